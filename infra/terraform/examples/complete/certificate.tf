resource "aws_acm_certificate" "broker" {
  domain_name       = var.domain_name
  validation_method = "DNS"

  lifecycle {
    create_before_destroy = true
  }
}

resource "aws_route53_record" "validation" {
  zone_id = var.route53_zone_id
  name    = one(aws_acm_certificate.broker.domain_validation_options).resource_record_name
  type    = "CNAME"
  records = [one(aws_acm_certificate.broker.domain_validation_options).resource_record_value]
  ttl     = 300
}

resource "aws_acm_certificate_validation" "broker" {
  certificate_arn         = aws_acm_certificate.broker.arn
  validation_record_fqdns = [aws_route53_record.validation.fqdn]
}
