# Values that the provider checks for their form, or that the tests look for.

mock_data "aws_region" {
  defaults = { region = "us-east-1" }
}

mock_data "aws_caller_identity" {
  defaults = { account_id = "111111111111" }
}

mock_data "aws_ami" {
  defaults = { id = "ami-0123456789abcdef0", root_device_name = "/dev/xvda" }
}

mock_data "aws_subnet" {
  defaults = { cidr_block = "10.0.0.0/24", availability_zone = "us-east-1c", availability_zone_id = "use1-az4" }
}

mock_resource "aws_launch_template" {
  defaults = { id = "lt-0123456789abcdef0", latest_version = 7 }
}

mock_resource "aws_iam_instance_profile" {
  defaults = { arn = "arn:aws:iam::111111111111:instance-profile/test" }
}

mock_resource "aws_lb" {
  defaults = { arn = "arn:aws:elasticloadbalancing:us-east-1:111111111111:loadbalancer/app/test/1" }
}

mock_resource "aws_lb_target_group" {
  defaults = { arn = "arn:aws:elasticloadbalancing:us-east-1:111111111111:targetgroup/test/1" }
}

mock_resource "aws_db_instance" {
  defaults = { endpoint = "database.test:5432" }
}

mock_resource "aws_s3_bucket" {
  defaults = { id = "packages", arn = "arn:aws:s3:::packages" }
}
