output "security_group_id" {
  description = "The security group to give to machines that lease memory."
  value       = aws_security_group.consumers.id
}

output "peering_connection_id" {
  description = "The peering between the two VPCs."
  value       = local.peering_id
}
