mock_provider "aws" {
  source = "./tests/mocks"
}

mock_provider "aws" {
  alias = "consumer"

  mock_data "aws_caller_identity" {
    defaults = { account_id = "222222222222" }
  }
}

override_data {
  target = data.aws_subnet.producer["use1-az1"]
  values = { availability_zone_id = "use1-az1", cidr_block = "10.0.1.0/24" }
}

override_data {
  target = data.aws_subnet.producer["use1-az2"]
  values = { availability_zone_id = "use1-az2", cidr_block = "10.0.2.0/24" }
}

override_data {
  target = data.aws_subnet.consumer["use1-az1"]
  values = { availability_zone_id = "use1-az1", cidr_block = "10.1.1.0/24" }
}

override_data {
  target = data.aws_subnet.consumer["use1-az2"]
  values = { availability_zone_id = "use1-az2", cidr_block = "10.1.2.0/24" }
}

override_data {
  target = data.aws_subnet.broker["use1-az1"]
  values = { availability_zone_id = "use1-az1", cidr_block = "10.0.9.0/24" }
}

variables {
  name = "shop"
  producers = {
    vpc_id            = "vpc-market"
    security_group_id = "sg-producers"
    subnets           = { for n in [1, 2, 3] : "use1-az${n}" => { id = "subnet-p${n}", route_table_id = "rtb-p${n}" } }
  }
  consumers = {
    vpc_id  = "vpc-shop"
    subnets = { for n in [1, 2] : "use1-az${n}" => { id = "subnet-c${n}", route_table_id = "rtb-c${n}" } }
  }
  broker = {
    security_group_id = "sg-broker"
    subnets           = { use1-az1 = { id = "subnet-b1", route_table_id = "rtb-b1" } }
  }
}

run "memory_is_routed_only_within_a_zone" {
  module {
    source = "./modules/consumer-access"
  }

  assert {
    condition = [
      for route in concat(values(aws_route.to_producers), values(aws_route.from_producers)) :
      "${route.route_table_id} ${route.destination_cidr_block}"
    ] == ["rtb-c1 10.0.1.0/24", "rtb-c2 10.0.2.0/24", "rtb-p1 10.1.1.0/24", "rtb-p2 10.1.2.0/24"]
    error_message = "Each subnet must have a route to its own zone's peer, and to no other."
  }
  assert {
    condition = [
      for route in concat(values(aws_route.to_broker), values(aws_route.from_broker)) :
      "${route.route_table_id} ${route.destination_cidr_block}"
    ] == ["rtb-c1 10.0.9.0/24", "rtb-c2 10.0.9.0/24", "rtb-b1 10.1.1.0/24", "rtb-b1 10.1.2.0/24"]
    error_message = "Every zone must reach the broker."
  }
  assert {
    condition = [
      for rule in concat(values(aws_vpc_security_group_ingress_rule.producers), values(aws_vpc_security_group_ingress_rule.broker)) :
      "${rule.security_group_id} ${rule.cidr_ipv4} ${rule.from_port}-${rule.to_port}"
      ] == [
      "sg-producers 10.1.1.0/24 8471-8599", "sg-producers 10.1.2.0/24 8471-8599",
      "sg-broker 10.1.1.0/24 443-443", "sg-broker 10.1.2.0/24 443-443",
    ]
    error_message = "The market must admit only the consumers' subnets, on Memtrade's ports."
  }
  assert {
    condition = [
      for rule in concat(values(aws_vpc_security_group_egress_rule.to_producers), values(aws_vpc_security_group_egress_rule.to_broker)) :
      "${rule.cidr_ipv4} ${rule.from_port}-${rule.to_port}"
    ] == ["10.0.1.0/24 8471-8599", "10.0.2.0/24 8471-8599", "10.0.9.0/24 443-443"]
    error_message = "Consumers must be let out to the market and nowhere else."
  }
  assert {
    condition     = aws_vpc_peering_connection.this.peer_owner_id == "222222222222"
    error_message = "The peer must be in the consumer's account."
  }
}

run "a_subnet_in_another_zone_is_refused" {
  command = plan
  module {
    source = "./modules/consumer-access"
  }
  override_data {
    target = data.aws_subnet.consumer["use1-az2"]
    values = { availability_zone_id = "use1-az3", cidr_block = "10.1.2.0/24" }
  }
  expect_failures = [data.aws_subnet.consumer["use1-az2"]]
}

run "a_route_table_for_several_zones_is_refused" {
  command = plan
  module {
    source = "./modules/consumer-access"
  }
  variables {
    consumers = {
      vpc_id  = "vpc-shop"
      subnets = { for n in [1, 2] : "use1-az${n}" => { id = "subnet-c${n}", route_table_id = "rtb-main" } }
    }
  }
  expect_failures = [var.consumers]
}
