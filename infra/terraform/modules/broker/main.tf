# Broker replicas. They keep no state, so every change is made by replacing them.

locals {
  name = "${var.name}-broker"
  port = 8470

  settings = merge(var.settings, {
    listen           = "0.0.0.0:${local.port}"
    spot             = var.spot
    zones            = join(",", var.zone_ids)
    allowed_networks = join(",", var.producer_cidrs)
    trusted_proxies  = join(",", data.aws_subnet.load_balancer[*].cidr_block)
  })

  secret_arns = { for name, secret in aws_secretsmanager_secret.this : name => secret.arn }

  # EC2's Describe actions cannot be limited to resources, only to a region.
  read_spot_prices = {
    Effect    = "Allow"
    Action    = ["ec2:DescribeAvailabilityZones", "ec2:DescribeInstanceTypes", "ec2:DescribeSpotPriceHistory"]
    Resource  = ["*"]
    Condition = { StringEquals = { "aws:RequestedRegion" = data.aws_region.current.region } }
  }
}

data "aws_region" "current" {}

module "replicas" {
  source = "../machines"

  name               = local.name
  subnet_ids         = var.subnet_ids
  security_group_ids = concat([aws_security_group.replicas.id], var.extra_security_group_ids)
  size               = { min = var.replicas, max = var.replicas }
  instance_type      = var.instance_type
  ami_id             = var.ami_id
  key_name           = var.key_name
  # Through the listener, since a target group has no health checks until one uses it.
  target_group_arns = [aws_lb_listener.https.default_action[0].target_group_arn]
  replace_on_change = true

  packages          = [var.release["common"], var.release["broker"]]
  secret_arns       = values(local.secret_arns)
  policy_statements = startswith(var.spot, "aws") ? [local.read_spot_prices] : []

  setup_script = file("${path.module}/setup.sh")
  parameters = {
    settings = local.settings
    database = {
      endpoint = aws_db_instance.this.endpoint
      name     = local.database_name
      user     = local.database_name
    }
    secret_arns = local.secret_arns
    # Not read by the script: they are here so that a new secret brings new replicas.
    secret_versions = [
      aws_secretsmanager_secret_version.database_password.version_id,
      aws_secretsmanager_secret_version.operator_token.version_id,
      aws_secretsmanager_secret_version.metrics_token.version_id,
    ]
  }
}
