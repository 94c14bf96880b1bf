locals {
  # From the accepter, since a route needs a peering that is active.
  peering_id = aws_vpc_peering_connection_accepter.this.vpc_peering_connection_id

  broker_paths = {
    for pair in setproduct(local.zone_ids, keys(local.broker_subnets)) :
    "${pair[0]} to ${pair[1]}" => { consumer = pair[0], broker = pair[1] }
  }
}

resource "aws_route" "to_producers" {
  provider = aws.consumer
  for_each = local.zone_ids

  route_table_id            = var.consumers.subnets[each.key].route_table_id
  destination_cidr_block    = data.aws_subnet.producer[each.key].cidr_block
  vpc_peering_connection_id = local.peering_id
}

resource "aws_route" "from_producers" {
  for_each = local.zone_ids

  route_table_id            = var.producers.subnets[each.key].route_table_id
  destination_cidr_block    = data.aws_subnet.consumer[each.key].cidr_block
  vpc_peering_connection_id = local.peering_id
}

resource "aws_route" "to_broker" {
  provider = aws.consumer
  for_each = local.broker_paths

  route_table_id            = var.consumers.subnets[each.value.consumer].route_table_id
  destination_cidr_block    = data.aws_subnet.broker[each.value.broker].cidr_block
  vpc_peering_connection_id = local.peering_id
}

resource "aws_route" "from_broker" {
  for_each = local.broker_paths

  route_table_id            = local.broker_subnets[each.value.broker].route_table_id
  destination_cidr_block    = data.aws_subnet.consumer[each.value.consumer].cidr_block
  vpc_peering_connection_id = local.peering_id
}
