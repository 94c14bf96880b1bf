output "releases" {
  description = "By version and then by package: its URL, ARN and SHA-256. One version is the `release` of the other modules."
  value = {
    for release in var.versions : release => {
      for name, file in local.files : file.package => {
        url    = "s3://${aws_s3_object.package[name].bucket}/${name}"
        arn    = "${aws_s3_bucket.this.arn}/${name}"
        sha256 = local.checksums[name]
      } if file.release == release
    }
  }
}
