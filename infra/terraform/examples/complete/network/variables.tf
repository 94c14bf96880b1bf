variable "name" {
  description = "Names the VPC and its subnets."
  type        = string
}

variable "cidr" {
  description = "A /16."
  type        = string
}

variable "zone_ids" {
  description = "Up to eight zones."
  type        = list(string)
}

variable "tiers" {
  description = "The names of up to seven sets of private subnets."
  type        = list(string)
}
