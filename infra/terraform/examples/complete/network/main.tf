# A VPC for the example: in each zone a public subnet, and a private one for each tier. One NAT
# gateway keeps it cheap; a market that must outlast a zone needs one in each.

locals {
  private = merge([
    for tier_index, tier in var.tiers : {
      for zone_index, zone_id in var.zone_ids : "${tier}-${zone_id}" => {
        tier    = tier
        zone_id = zone_id
        cidr    = cidrsubnet(var.cidr, 6, 8 * (tier_index + 1) + zone_index)
      }
    }
  ]...)
}

resource "aws_vpc" "this" {
  cidr_block           = var.cidr
  enable_dns_hostnames = true
  tags                 = { Name = var.name }
}

resource "aws_internet_gateway" "this" {
  vpc_id = aws_vpc.this.id
}

resource "aws_subnet" "public" {
  count = length(var.zone_ids)

  vpc_id               = aws_vpc.this.id
  availability_zone_id = var.zone_ids[count.index]
  cidr_block           = cidrsubnet(var.cidr, 6, count.index)
  tags                 = { Name = "${var.name}-public-${var.zone_ids[count.index]}" }
}

resource "aws_route_table" "public" {
  vpc_id = aws_vpc.this.id
}

resource "aws_route" "internet" {
  route_table_id         = aws_route_table.public.id
  destination_cidr_block = "0.0.0.0/0"
  gateway_id             = aws_internet_gateway.this.id
}

resource "aws_route_table_association" "public" {
  count = length(var.zone_ids)

  subnet_id      = aws_subnet.public[count.index].id
  route_table_id = aws_route.internet.route_table_id
}

resource "aws_eip" "nat" {
  domain = "vpc"
}

resource "aws_nat_gateway" "this" {
  allocation_id = aws_eip.nat.id
  subnet_id     = aws_route_table_association.public[0].subnet_id
}

resource "aws_subnet" "private" {
  for_each = local.private

  vpc_id               = aws_vpc.this.id
  availability_zone_id = each.value.zone_id
  cidr_block           = each.value.cidr
  tags                 = { Name = "${var.name}-${each.key}" }
}

resource "aws_route_table" "private" {
  for_each = local.private
  vpc_id   = aws_vpc.this.id
}

resource "aws_route" "nat" {
  for_each = local.private

  route_table_id         = aws_route_table.private[each.key].id
  destination_cidr_block = "0.0.0.0/0"
  nat_gateway_id         = aws_nat_gateway.this.id
}

resource "aws_route_table_association" "private" {
  for_each = local.private

  subnet_id      = aws_subnet.private[each.key].id
  route_table_id = aws_route.nat[each.key].route_table_id
}
