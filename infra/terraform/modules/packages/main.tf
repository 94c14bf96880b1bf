# A private bucket of packages. Their checksums travel apart from them, in user data, so that
# whoever can write to the bucket still cannot choose what machines install.

locals {
  architectures = { common = "amd64", broker = "amd64", producer = "amd64", silo-dkms = "all" }

  files = merge([
    for release in var.versions : {
      for package, architecture in local.architectures :
      "memtrade-${package}_${release}_${architecture}.deb" => { release = release, package = package }
    }
  ]...)

  checksums = { for name, _ in local.files : name => filesha256("${var.directory}/${name}") }
}

resource "aws_s3_bucket" "this" {
  bucket_prefix = "${var.name}-packages-"
}

resource "aws_s3_bucket_public_access_block" "this" {
  bucket                  = aws_s3_bucket.this.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

resource "aws_s3_bucket_policy" "tls_only" {
  bucket = aws_s3_bucket_public_access_block.this.bucket
  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [{
      Effect    = "Deny"
      Principal = "*"
      Action    = "s3:*"
      Resource  = [aws_s3_bucket.this.arn, "${aws_s3_bucket.this.arn}/*"]
      Condition = { Bool = { "aws:SecureTransport" = "false" } }
    }]
  })
}

resource "aws_s3_object" "package" {
  for_each = local.files

  bucket                 = aws_s3_bucket_policy.tls_only.bucket
  key                    = each.key
  source                 = "${var.directory}/${each.key}"
  source_hash            = local.checksums[each.key]
  content_type           = "application/vnd.debian.binary-package"
  server_side_encryption = "AES256"
}
