# Peers a consumer's VPC with the market's. Memory is routed only within a zone, where peered
# traffic is free; the broker is routed from every zone. `aws.consumer` may be another account.

locals {
  zone_ids       = toset(keys(var.consumers.subnets))
  broker_subnets = var.broker == null ? {} : var.broker.subnets
}

data "aws_caller_identity" "consumer" {
  provider = aws.consumer
}

data "aws_subnet" "consumer" {
  provider = aws.consumer
  for_each = local.zone_ids
  id       = var.consumers.subnets[each.key].id

  lifecycle {
    postcondition {
      condition     = self.availability_zone_id == each.key
      error_message = "${self.id} is in ${self.availability_zone_id}, not ${each.key}."
    }
  }
}

data "aws_subnet" "producer" {
  for_each = local.zone_ids
  id       = var.producers.subnets[each.key].id

  lifecycle {
    postcondition {
      condition     = self.availability_zone_id == each.key
      error_message = "${self.id} is in ${self.availability_zone_id}, not ${each.key}."
    }
  }
}

data "aws_subnet" "broker" {
  for_each = local.broker_subnets
  id       = each.value.id
}

resource "aws_vpc_peering_connection" "this" {
  vpc_id        = var.producers.vpc_id
  peer_vpc_id   = var.consumers.vpc_id
  peer_owner_id = data.aws_caller_identity.consumer.account_id
  tags          = { Name = var.name }
}

resource "aws_vpc_peering_connection_accepter" "this" {
  provider                  = aws.consumer
  vpc_peering_connection_id = aws_vpc_peering_connection.this.id
  auto_accept               = true
  tags                      = { Name = var.name }
}
