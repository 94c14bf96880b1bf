mock_provider "aws" {
  source = "./tests/mocks"
}

variables {
  name               = "test"
  subnet_ids         = ["subnet-a"]
  security_group_ids = ["sg-a"]
  size               = { min = 2, max = 2 }
  instance_type      = "m6i.large"
  packages           = [{ url = "s3://packages/a.deb", arn = "arn:aws:s3:::packages/a.deb", sha256 = "sum" }]
  secret_arns        = ["secret"]
  setup_script       = "#!/bin/sh\n"
  replace_on_change  = false
}

run "machines_are_private_and_encrypted" {
  module {
    source = "./modules/machines"
  }

  assert {
    condition = (
      aws_launch_template.this.metadata_options[0].http_tokens == "required" &&
      aws_launch_template.this.metadata_options[0].http_put_response_hop_limit == 1
    )
    error_message = "The metadata service must need a token, and be out of reach of containers."
  }
  assert {
    condition     = [for disk in aws_launch_template.this.block_device_mappings : [disk.device_name, disk.ebs[0].encrypted]] == [["/dev/xvda", "true"]]
    error_message = "The image's root volume must be encrypted."
  }
  assert {
    condition     = aws_launch_template.this.network_interfaces[0].associate_public_ip_address == "false"
    error_message = "A machine must have no public address, even in a public subnet."
  }
  assert {
    condition     = data.aws_ami.this.owners == tolist(["136693071363"])
    error_message = "Anyone can publish an image with Debian's name, so the owner must be Debian."
  }
  assert {
    condition     = aws_launch_template.this.user_data == base64gzip(output.cloud_config) && startswith(output.cloud_config, "#cloud-config\n")
    error_message = "The user data must be the cloud-config that the other tests read."
  }
  assert {
    condition     = jsondecode(aws_iam_role.this.assume_role_policy).Statement[*].Principal == [{ Service = "ec2.amazonaws.com" }]
    error_message = "Only EC2 may take the role."
  }
  assert {
    condition     = length(aws_autoscaling_group.this.instance_refresh) == 0 && aws_autoscaling_group.this.health_check_type == "EC2"
    error_message = "Machines must not be replaced unless that was asked for."
  }
}

run "a_replacement_proves_itself_before_the_old_machine_goes" {
  module {
    source = "./modules/machines"
  }
  variables {
    replace_on_change = true
    target_group_arns = ["arn:aws:elasticloadbalancing:us-east-1:111111111111:targetgroup/test/1"]
  }

  assert {
    condition     = aws_autoscaling_group.this.launch_template[0].version == "7"
    error_message = "With $Latest in place of a number, a new template would start no refresh."
  }
  assert {
    condition = (
      aws_autoscaling_group.this.health_check_type == "ELB" &&
      aws_autoscaling_group.this.instance_refresh[0].preferences[0].min_healthy_percentage == 100 &&
      tonumber(aws_autoscaling_group.this.instance_refresh[0].preferences[0].instance_warmup) > aws_autoscaling_group.this.health_check_grace_period
    )
    error_message = "A refresh must keep every old machine until the new one's health checks count."
  }
}
