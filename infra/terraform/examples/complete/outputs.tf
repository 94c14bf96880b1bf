output "url" {
  description = "MEMTRADE_URL, and the address of the console."
  value       = module.broker.url
}

output "operator_token_secret_arn" {
  description = "Read the operator's token from here."
  value       = module.broker.operator_token_secret_arn
}

output "enrolment_token_secret_arn" {
  description = "Put an enrolment token here, and the producers join."
  value       = module.producers.enrolment_token_secret_arn
}

output "database_identifier" {
  description = "The RDS instance, for snapshots."
  value       = module.broker.database_identifier
}

output "database_access" {
  description = "What a machine of yours needs to reach the database, for a backup or a restore."
  value       = module.broker.database_access
}

output "producer_group_name" {
  description = "The producers' autoscaling group."
  value       = module.producers.autoscaling_group_name
}

output "consumer_subnet_ids" {
  description = "Where to start consumers. Each key is the MEMTRADE_ZONE of its subnet."
  value       = { for zone_id, subnet in module.consumer_network.subnets["consumers"] : zone_id => subnet.id }
}

output "consumer_security_group_id" {
  description = "The security group to give them."
  value       = module.consumer_access.security_group_id
}
