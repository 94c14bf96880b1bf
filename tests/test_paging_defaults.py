"""With no durability named, a store takes the cheapest that outlives a producer."""

from tests.support.commands import Shell
from tests.support.nbd import consumer_variables, serve

# Three slabs when coded, and four as two replicas.
SIZE = "128MiB"


def test_the_default_durability_follows_the_size_of_the_market(start_market, tmp_path):
    market = start_market(producers=3)

    def default():
        with serve(market, size=SIZE, spill=tmp_path) as server:
            disk = server.connect()
            assert disk.holds(disk.fill(4))
            return server.status()["durability"]

    assert default() == "ec:2+1"
    market.stop_producer(2)
    assert default() == "replicas:2"
    market.stop_producer(1)
    assert default() == f"disk:{tmp_path}"
    flags = ["--size", SIZE, "--socket", tmp_path / "s", "--spill", "none"]
    assert "producers" in Shell(**consumer_variables(market)).complaint("swap", "serve", *flags)
