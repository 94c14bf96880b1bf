variable "name" {
  description = "Names this consumer's security group and peering."
  type        = string
}

variable "producers" {
  description = "The market's VPC, the fleet's security group, and its subnets by zone id."
  type = object({
    vpc_id            = string
    security_group_id = string
    subnets           = map(object({ id = string, route_table_id = string }))
  })

  validation {
    condition     = length(distinct(values(var.producers.subnets)[*].route_table_id)) == length(var.producers.subnets)
    error_message = "Each zone needs its own route table, since routes are what keep traffic in its zone."
  }
}

variable "consumers" {
  description = "The consumers' VPC, in the same region, and their subnets by zone id."
  type = object({
    vpc_id  = string
    subnets = map(object({ id = string, route_table_id = string }))
  })

  validation {
    condition     = length(distinct(values(var.consumers.subnets)[*].route_table_id)) == length(var.consumers.subnets)
    error_message = "Each zone needs its own route table, since routes are what keep traffic in its zone."
  }

  validation {
    condition     = length(setsubtract(keys(var.consumers.subnets), keys(var.producers.subnets))) == 0
    error_message = "Each consumer subnet needs producers in its zone; they are in ${join(", ", keys(var.producers.subnets))}."
  }
}

variable "broker" {
  description = "An internal load balancer in the market's VPC: its security group, and its subnets by zone id. Null for a public one."
  type = object({
    security_group_id = string
    subnets           = map(object({ id = string, route_table_id = string }))
  })
  default = null

  validation {
    condition = length(setintersection(
      try(values(var.broker.subnets)[*].route_table_id, []), values(var.producers.subnets)[*].route_table_id,
    )) == 0
    error_message = "The broker is reached from every zone, so it needs subnets and route tables apart from the producers'."
  }

  validation {
    condition     = var.broker == null ? true : length(distinct(values(var.broker.subnets)[*].route_table_id)) == length(var.broker.subnets)
    error_message = "Each of the broker's subnets needs its own route table."
  }
}
