locals {
  is_public                = length(var.public_subnet_ids) > 0
  load_balancer_subnet_ids = local.is_public ? var.public_subnet_ids : var.subnet_ids
}

data "aws_subnet" "load_balancer" {
  count = length(local.load_balancer_subnet_ids)
  id    = local.load_balancer_subnet_ids[count.index]
}

resource "aws_lb" "this" {
  name                       = local.name
  load_balancer_type         = "application"
  internal                   = !local.is_public
  subnets                    = local.load_balancer_subnet_ids
  security_groups            = [aws_security_group.load_balancer.id]
  drop_invalid_header_fields = true
  # Above the longest long poll (60 s), and below the broker's keep-alive (75 s) so that a request
  # is never sent on a connection that the broker is closing.
  idle_timeout = 70
}

resource "aws_lb_target_group" "this" {
  name     = local.name
  vpc_id   = var.vpc_id
  port     = local.port
  protocol = "HTTPS"
  # Long polls end by themselves in this time.
  deregistration_delay = 70

  health_check {
    protocol            = "HTTPS"
    path                = "/readyz"
    interval            = 10
    timeout             = 6
    healthy_threshold   = 2
    unhealthy_threshold = 2
  }
}

resource "aws_lb_listener" "https" {
  load_balancer_arn = aws_lb.this.arn
  port              = 443
  protocol          = "HTTPS"
  ssl_policy        = "ELBSecurityPolicy-TLS13-1-2-Res-2021-06"
  certificate_arn   = var.certificate_arn

  default_action {
    type             = "forward"
    target_group_arn = aws_lb_target_group.this.arn
  }
}

resource "aws_route53_record" "this" {
  count = var.dns == null ? 0 : 1

  zone_id = var.dns.zone_id
  name    = var.domain_name
  type    = "A"

  alias {
    name                   = aws_lb.this.dns_name
    zone_id                = aws_lb.this.zone_id
    evaluate_target_health = false
  }
}
