"""What slabd needs in order to serve `redis` leases: a program, a user, ports, a cgroup and TLS."""
