"""Prepares and inspects the imitation account of apply-to-moto.sh, in moto's own environment."""

import base64
import gzip
import hashlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

import boto3
import yaml


def client(service: str) -> Any:
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    assert endpoint.startswith("http://127.0.0.1:"), f"{endpoint} is not moto on loopback"
    return boto3.client(service, endpoint_url=endpoint)


def prepare() -> None:
    """Make what an operator already has, and print the example's variables."""
    zone = client("route53").create_hosted_zone(Name="example.com", CallerReference="memtrade")
    variables = {
        "region": "us-east-1",
        "zone_ids": ["use1-az1", "use1-az2"],
        "domain_name": "memtrade.example.com",
        "route53_zone_id": zone["HostedZone"]["Id"].rpartition("/")[2],
        # moto has none of Debian's images.
        "ami_id": client("ec2").describe_images(Owners=["amazon"])["Images"][0]["ImageId"],
        "disposable": True,
    }
    print(json.dumps(variables))


def check_applied(state_file: str, packages_directory: str) -> None:
    state = Path(state_file).read_text()
    user_data = _user_data()
    assert len(user_data) == 2, "there should be a launch template for each of the two groups"

    password, token = _secret("database-password"), _secret("operator-token")
    assert re.fullmatch("[A-Za-z0-9]{40}", password), "the password is not safe in a URL"
    assert re.fullmatch("mt_[0-9a-f]{64}", token), "the broker would refuse the operator's token"
    for secret in (password, token, _secret("metrics-token")):
        assert secret not in state, "a secret is in the state"
        assert not any(secret in text for text in user_data), "a secret is in user data"

    for text in user_data:
        files = {file["path"]: file["content"] for file in yaml.safe_load(text)["write_files"]}
        parameters = json.loads(files["/usr/local/lib/memtrade-setup/parameters.json"])
        assert len(parameters["packages"]) == 2, "a machine needs the common package and its own"
        for package in parameters["packages"]:
            bucket, key = package["url"].removeprefix("s3://").split("/")
            stored = client("s3").get_object(Bucket=bucket, Key=key)["Body"].read()
            assert stored == Path(packages_directory, key).read_bytes(), f"{key} has changed"
            assert hashlib.sha256(stored).hexdigest() == package["sha256"], f"{key}: bad checksum"

    rules = client("ec2").describe_security_group_rules()["SecurityGroupRules"]
    sources = [rule.get("CidrIpv4") for rule in rules if not rule["IsEgress"]]
    assert any(sources), "no rule admits anyone"
    assert "0.0.0.0/0" not in sources, "something is open to the world"
    print("No secret is in the state or user data, the packages match, and nothing is open to all.")


def check_destroyed() -> None:
    ec2 = client("ec2")
    left = {
        "VPCs": [vpc for vpc in ec2.describe_vpcs()["Vpcs"] if not vpc["IsDefault"]],
        "launch templates": ec2.describe_launch_templates()["LaunchTemplates"],
        "groups": client("autoscaling").describe_auto_scaling_groups()["AutoScalingGroups"],
        "load balancers": client("elbv2").describe_load_balancers()["LoadBalancers"],
        "databases": client("rds").describe_db_instances()["DBInstances"],
        "buckets": client("s3").list_buckets()["Buckets"],
        "secrets": client("secretsmanager").list_secrets()["SecretList"],
        "roles": client("iam").list_roles()["Roles"],
    }
    kinds = [kind for kind, found in left.items() if found]
    assert not kinds, f"destroy left {', '.join(kinds)}"


def _secret(name: str) -> str:
    secrets = client("secretsmanager")
    [arn] = [each["ARN"] for each in secrets.list_secrets()["SecretList"] if name in each["Name"]]
    return str(secrets.get_secret_value(SecretId=arn)["SecretString"])


def _user_data() -> list[str]:
    ec2 = client("ec2")
    return [
        gzip.decompress(base64.b64decode(version["LaunchTemplateData"]["UserData"])).decode()
        for template in ec2.describe_launch_templates()["LaunchTemplates"]
        for version in ec2.describe_launch_template_versions(
            LaunchTemplateId=template["LaunchTemplateId"]
        )["LaunchTemplateVersions"]
    ]


if __name__ == "__main__":
    commands: dict[str, Any] = {
        "prepare": prepare,
        "check-applied": check_applied,
        "check-destroyed": check_destroyed,
    }
    commands[sys.argv[1]](*sys.argv[2:])
