locals {
  # slabd, and then the Redis and Valkey stores.
  memory_ports = { from = 8471, to = 8599 }
}

resource "aws_security_group" "consumers" {
  provider    = aws.consumer
  name_prefix = "${var.name}-"
  description = "Memtrade consumers"
  vpc_id      = var.consumers.vpc_id
}

resource "aws_vpc_security_group_egress_rule" "to_producers" {
  provider = aws.consumer
  for_each = local.zone_ids

  security_group_id = aws_security_group.consumers.id
  description       = "Memory in ${each.key}"
  cidr_ipv4         = data.aws_subnet.producer[each.key].cidr_block
  ip_protocol       = "tcp"
  from_port         = local.memory_ports.from
  to_port           = local.memory_ports.to
}

resource "aws_vpc_security_group_ingress_rule" "producers" {
  for_each = local.zone_ids

  security_group_id = var.producers.security_group_id
  description       = "${var.name} in ${each.key}"
  cidr_ipv4         = data.aws_subnet.consumer[each.key].cidr_block
  ip_protocol       = "tcp"
  from_port         = local.memory_ports.from
  to_port           = local.memory_ports.to
}

resource "aws_vpc_security_group_egress_rule" "to_broker" {
  provider = aws.consumer
  # A public load balancer has no fixed addresses.
  for_each = var.broker == null ? { public = "0.0.0.0/0" } : {
    for zone_id, _ in local.broker_subnets : zone_id => data.aws_subnet.broker[zone_id].cidr_block
  }

  security_group_id = aws_security_group.consumers.id
  description       = "Broker (${each.key})"
  cidr_ipv4         = each.value
  ip_protocol       = "tcp"
  from_port         = 443
  to_port           = 443
}

resource "aws_vpc_security_group_ingress_rule" "broker" {
  for_each = var.broker == null ? toset([]) : local.zone_ids

  security_group_id = var.broker.security_group_id
  description       = "${var.name} in ${each.key}"
  cidr_ipv4         = data.aws_subnet.consumer[each.key].cidr_block
  ip_protocol       = "tcp"
  from_port         = 443
  to_port           = 443
}
