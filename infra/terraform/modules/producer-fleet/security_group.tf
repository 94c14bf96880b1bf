resource "aws_security_group" "this" {
  name_prefix = "${local.name}-"
  description = "Memtrade producers"
  vpc_id      = var.vpc_id
}

resource "aws_vpc_security_group_ingress_rule" "consumers" {
  for_each = var.consumer_cidrs

  security_group_id = aws_security_group.this.id
  description       = each.key
  cidr_ipv4         = each.value
  ip_protocol       = "tcp"
  from_port         = local.ports.from
  to_port           = local.ports.to
}

resource "aws_vpc_security_group_egress_rule" "web" {
  for_each = { for pair in setproduct(var.egress_cidrs, [80, 443]) : "${pair[0]}:${pair[1]}" => pair }

  security_group_id = aws_security_group.this.id
  description       = "apt, AWS APIs and the broker"
  cidr_ipv4         = each.value[0]
  ip_protocol       = "tcp"
  from_port         = each.value[1]
  to_port           = each.value[1]
}
