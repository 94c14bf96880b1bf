output "vpc_id" {
  description = "The VPC."
  value       = aws_vpc.this.id
}

output "public_subnet_ids" {
  description = "One in each zone."
  value       = aws_route_table_association.public[*].subnet_id
}

output "nat_cidr" {
  description = "The address from which the private subnets reach the internet."
  value       = "${aws_eip.nat.public_ip}/32"
}

output "subnets" {
  description = "The private subnets, by tier and zone id. They are known only once they have a way out."
  value = {
    for tier in var.tiers : tier => {
      for key, subnet in local.private : subnet.zone_id => {
        id             = aws_route_table_association.private[key].subnet_id
        route_table_id = aws_route_table.private[key].id
        cidr           = subnet.cidr
      } if subnet.tier == tier
    }
  }
}
