# Ephemeral values and write-only arguments, so that no secret is in a plan or in the state.

ephemeral "random_password" "database" {
  length  = 40
  special = false
}

ephemeral "random_password" "operator_token" {
  length = 64
}

ephemeral "random_password" "metrics_token" {
  length  = 40
  special = false
}

resource "aws_secretsmanager_secret" "this" {
  for_each = toset(["database_password", "metrics_token", "operator_token"])

  name_prefix             = "${var.name}/${replace(each.key, "_", "-")}-"
  description             = "Memtrade's ${replace(each.key, "_", " ")}"
  recovery_window_in_days = var.disposable ? 0 : 30
}

resource "aws_secretsmanager_secret_version" "database_password" {
  secret_id                = local.secret_arns["database_password"]
  secret_string_wo         = ephemeral.random_password.database.result
  secret_string_wo_version = var.secret_versions.database_password

  # Each apply draws another password, so a new database and its secret must come from the same one.
  lifecycle {
    replace_triggered_by = [aws_db_instance.this.resource_id]
  }
}

resource "aws_secretsmanager_secret_version" "metrics_token" {
  secret_id                = local.secret_arns["metrics_token"]
  secret_string_wo         = ephemeral.random_password.metrics_token.result
  secret_string_wo_version = var.secret_versions.metrics_token
}

resource "aws_secretsmanager_secret_version" "operator_token" {
  secret_id = local.secret_arns["operator_token"]
  # The hash only gives it the form of a token: 64 hexadecimal digits.
  secret_string_wo         = "mt_${sha256(ephemeral.random_password.operator_token.result)}"
  secret_string_wo_version = var.secret_versions.operator_token
}
