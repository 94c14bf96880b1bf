locals {
  setup_directory = "/usr/local/lib/memtrade-setup"

  parameters = merge(var.parameters, {
    region   = data.aws_region.current.region
    packages = [for package in var.packages : { url = package.url, sha256 = package.sha256 }]
  })

  scripts = merge(
    { "common.sh" = file("${path.module}/common.sh"), "setup" = var.setup_script },
    var.workload_script == null ? {} : { "workload" = var.workload_script },
  )

  cloud_config = "#cloud-config\n${yamlencode({
    write_files = concat(
      [
        for name, content in local.scripts :
        { path = "${local.setup_directory}/${name}", permissions = "0755", content = content }
      ],
      [
        {
          path        = "${local.setup_directory}/parameters.json"
          permissions = "0644"
          content     = jsonencode(local.parameters)
        },
        {
          path        = "/etc/systemd/system/memtrade-setup.service"
          permissions = "0644"
          content     = file("${path.module}/memtrade-setup.service")
        },
      ],
    )
    runcmd = concat(
      var.workload_script == null ? [] : [["${local.setup_directory}/workload"]],
      [
        ["systemctl", "daemon-reload"],
        ["systemctl", "enable", "--now", "--no-block", "memtrade-setup.service"],
      ],
    )
  })}"
}
