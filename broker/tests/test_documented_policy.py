"""The example in docs/pricing.md sets a broker's price. cli/tests runs it in the simulator."""

from tests.support.documented_policy import save_documented_policy


def test_the_documented_policy_sets_a_brokers_price(open_world, tmp_path):
    policy = save_documented_policy(tmp_path)
    world = open_world(price=None, spot="$0.004", policy=policy, price_interval=100)
    world.machine(10)
    consumer = world.consumer()
    world.run(100)
    assert consumer.price().price_nanousd_per_gib_hour == 1_000_000
    world.lease(consumer, 10)
    world.run(200)
    assert consumer.price().price_nanousd_per_gib_hour == 1_040_400
