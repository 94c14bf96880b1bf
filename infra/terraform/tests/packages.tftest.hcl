mock_provider "aws" {
  source = "./tests/mocks"
}

variables {
  directory = "tests/stand-ins"
}

run "packages_are_private_and_have_checksums" {
  module {
    source = "./modules/packages"
  }
  variables {
    versions = ["0.0.0"]
  }

  assert {
    condition = alltrue([
      aws_s3_bucket_public_access_block.this.block_public_acls,
      aws_s3_bucket_public_access_block.this.block_public_policy,
      aws_s3_bucket_public_access_block.this.ignore_public_acls,
      aws_s3_bucket_public_access_block.this.restrict_public_buckets,
    ])
    error_message = "The bucket could be made public."
  }
  assert {
    condition = [
      for statement in jsondecode(aws_s3_bucket_policy.tls_only.policy).Statement :
      [statement.Effect, statement.Condition.Bool["aws:SecureTransport"]]
    ] == [["Deny", "false"]]
    error_message = "The bucket's policy must refuse plain HTTP, and grant nothing."
  }
  assert {
    condition     = [for object in aws_s3_object.package : object.server_side_encryption] == ["AES256", "AES256", "AES256", "AES256"]
    error_message = "There must be four packages, all encrypted."
  }
  assert {
    condition = output.releases["0.0.0"]["broker"] == {
      url    = "s3://packages/memtrade-broker_0.0.0_amd64.deb"
      arn    = "arn:aws:s3:::packages/memtrade-broker_0.0.0_amd64.deb"
      sha256 = filesha256("tests/stand-ins/memtrade-broker_0.0.0_amd64.deb")
    }
    error_message = "A release must name each file and its checksum."
  }
}

run "a_version_that_was_not_built_is_refused" {
  command = plan
  module {
    source = "./modules/packages"
  }
  variables {
    versions = ["0.0.0", "9.9.9"]
  }
  expect_failures = [var.versions]
}
