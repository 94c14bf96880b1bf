variable "name" {
  description = "The start of the bucket's name."
  type        = string
  default     = "memtrade"
}

variable "directory" {
  description = "Where `make deb` left the packages."
  type        = string
}

variable "versions" {
  description = "The versions to publish. Keep each one for as long as a launch template names it."
  type        = set(string)

  validation {
    condition = alltrue([
      for release in var.versions :
      length(fileset(var.directory, "memtrade-{common,broker,producer,silo-dkms}_${release}_{amd64,all}.deb")) == 4
    ])
    error_message = "${var.directory} lacks some of the four packages of ${join(", ", var.versions)}; run `make deb`."
  }
}
