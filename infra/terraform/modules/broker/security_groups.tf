# Clients reach the load balancer, which reaches the replicas, which reach the database.

locals {
  hops = {
    replicas = { from = aws_security_group.load_balancer.id, to = aws_security_group.replicas.id, port = local.port }
    database = { from = aws_security_group.replicas.id, to = aws_security_group.database.id, port = 5432 }
  }
  web_egress = setproduct(var.egress_cidrs, [80, 443])
}

resource "aws_security_group" "load_balancer" {
  name_prefix = "${var.name}-load-balancer-"
  description = "Memtrade load balancer"
  vpc_id      = var.vpc_id
}

resource "aws_security_group" "replicas" {
  name_prefix = "${local.name}-"
  description = "Memtrade broker replicas"
  vpc_id      = var.vpc_id
}

resource "aws_security_group" "database" {
  name_prefix = "${var.name}-database-"
  description = "Memtrade database"
  vpc_id      = var.vpc_id
}

resource "aws_vpc_security_group_ingress_rule" "clients" {
  for_each = var.client_cidrs

  security_group_id = aws_security_group.load_balancer.id
  description       = each.key
  cidr_ipv4         = each.value
  ip_protocol       = "tcp"
  from_port         = 443
  to_port           = 443
}

resource "aws_vpc_security_group_ingress_rule" "hop" {
  for_each = local.hops

  security_group_id            = each.value.to
  referenced_security_group_id = each.value.from
  ip_protocol                  = "tcp"
  from_port                    = each.value.port
  to_port                      = each.value.port
}

resource "aws_vpc_security_group_egress_rule" "hop" {
  for_each = local.hops

  security_group_id            = each.value.from
  referenced_security_group_id = each.value.to
  ip_protocol                  = "tcp"
  from_port                    = each.value.port
  to_port                      = each.value.port
}

resource "aws_vpc_security_group_egress_rule" "web" {
  for_each = { for pair in local.web_egress : "${pair[0]}:${pair[1]}" => pair }

  security_group_id = aws_security_group.replicas.id
  description       = "apt and AWS APIs"
  cidr_ipv4         = each.value[0]
  ip_protocol       = "tcp"
  from_port         = each.value[1]
  to_port           = each.value[1]
}
