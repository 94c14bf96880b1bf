output "url" {
  description = "MEMTRADE_URL, and the address of the console."
  value       = "https://${var.domain_name}"
}

output "load_balancer_dns_name" {
  description = "What `domain_name` must point at."
  value       = aws_lb.this.dns_name
}

output "security_group_id" {
  description = "The load balancer's security group, for the consumer-access module."
  value       = aws_security_group.load_balancer.id
}

output "operator_token_secret_arn" {
  description = "The secret that holds the operator's token."
  value       = local.secret_arns["operator_token"]
}

output "metrics_token_secret_arn" {
  description = "The secret that holds the token for Prometheus."
  value       = local.secret_arns["metrics_token"]
}

output "database_identifier" {
  description = "The RDS instance, for snapshots."
  value       = aws_db_instance.this.identifier
}

output "database_access" {
  description = "What a machine of yours needs to reach the database, for a backup or a restore."
  value = {
    endpoint            = aws_db_instance.this.endpoint
    security_group_id   = aws_security_group.database.id
    password_secret_arn = local.secret_arns["database_password"]
  }
}

output "autoscaling_group_name" {
  description = "The replicas' autoscaling group."
  value       = module.replicas.autoscaling_group_name
}

output "cloud_config" {
  description = "The replicas' user data, for review."
  value       = module.replicas.cloud_config
}

output "policy" {
  description = "All that the replicas' role may do, as JSON, for review."
  value       = module.replicas.policy
}
