# Ephemeral values and write-only arguments, so that no secret is in a plan or in the state.

ephemeral "random_password" "database" {
  length  = 40
  special = false
}

ephemeral "random_password" "operator_token" {
  length = 64
}

resource "aws_secretsmanager_secret" "database_password" {
  name_prefix             = "${var.name}/database-password-"
  description             = "The password of Memtrade's database"
  recovery_window_in_days = var.disposable ? 0 : 30
}

resource "aws_secretsmanager_secret_version" "database_password" {
  secret_id                = aws_secretsmanager_secret.database_password.id
  secret_string_wo         = ephemeral.random_password.database.result
  secret_string_wo_version = var.database_password_version

  # Each apply draws another password, so a new database and its secret must come from the same one.
  lifecycle {
    replace_triggered_by = [aws_db_instance.this.resource_id]
  }
}

resource "aws_secretsmanager_secret" "operator_token" {
  name_prefix             = "${var.name}/operator-token-"
  description             = "The token of Memtrade's operator"
  recovery_window_in_days = var.disposable ? 0 : 30
}

resource "aws_secretsmanager_secret_version" "operator_token" {
  secret_id = aws_secretsmanager_secret.operator_token.id
  # The hash only gives it the form of a token: 64 hexadecimal digits.
  secret_string_wo         = "mt_${sha256(ephemeral.random_password.operator_token.result)}"
  secret_string_wo_version = var.operator_token_version
}
