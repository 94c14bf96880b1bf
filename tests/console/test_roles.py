"""Each role's main path."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from memtrade_protocol import models
from memtrade_protocol.errors import Unauthorized
from memtrade_protocol.units import GIB, format_usd
from tests.support.commands import eventually


def test_market_shows_the_price_and_reads_out_under_the_pointer(market, open_console):
    tab = open_console(market.consumer_token)
    expect(tab.figure("Price per GiB-hour")).to_have_text("$0.000400")
    expect(tab.figure("Saving against spot")).to_have_text("75%")
    expect(tab.page.get_by_role("slider")).to_have_count(3)
    tab.page.get_by_role("slider", name="Price against spot").hover()
    expect(tab.page.locator(".read-out p")).to_have_text(["Memtrade$0.0004", "Spot$0.0016"])
    with tab.page.expect_request(re.compile("last_seconds=3600$")):
        tab.press("1h")
    tab.page.reload()
    expect(tab.page.get_by_role("button", name="1h")).to_have_attribute("aria-pressed", "true")


def test_consumer_quotes_leases_renews_releases_and_gets_a_statement(tenant, open_console):
    consumer = tenant("consumer", dollars=5)
    tab = open_console(consumer.token)
    tab.follow("Leases")
    expect(tab.card("Leases")).to_contain_text("No active leases")
    tab.follow("New lease")
    tab.page.get_by_label("Size").fill("900 GiB")
    expect(tab.card("Quote")).to_contain_text("Not that much is for sale")
    tab.page.get_by_label("Size").fill("lots")
    tab.press("Create lease")
    expect(tab.card("What you need")).to_contain_text("Write a size like")
    tab.page.get_by_label("Size").fill("100 MiB")
    tab.page.get_by_label("Term").fill("30m")
    tab.page.get_by_label("Name").fill("sessions")
    expect(tab.card("Quote")).to_contain_text("$0.0000250for 128 MiB over 30 min")
    tab.press("Create lease")
    tab.wait_for("sessions")
    (lease,) = consumer.leases()
    assert (lease.slabs, lease.duration_seconds) == (2, 1800)
    eventually(lambda: all(grant.slab_ids for grant in consumer.lease(lease.id).grants))

    tab.press("Renew")
    tab.confirm("Renew lease", {"New term": "2 h"})
    expect(tab.rows("History").first).to_contain_text("Lease renewedfor 2 h")
    expect(tab.rows("Grants").first).to_contain_text("Serving")
    tab.press("Resize")
    tab.confirm("Resize lease", {"New size": "64 MiB"})
    expect(tab.figure("Size")).to_have_text("64 MiB")
    tab.press("Release")
    tab.confirm("Cancel")
    assert consumer.lease(lease.id).state == "active"
    tab.press("Release")
    tab.confirm("Release lease")
    expect(tab.state).to_have_text("Released")

    tab.follow("Billing")
    spent_nanousd = consumer.lease(lease.id).spent_nanousd
    assert spent_nanousd > 0
    expect(tab.figure("Spent").get_by_title(format_usd(spent_nanousd), exact=True)).to_be_visible()
    assert [row["lease_id"] for row in tab.download_csv()] == [lease.id]
    writes = [each for each in tab.requests if each.method != "GET" and "/quotes" not in each.url]
    assert len({each.headers["idempotency-key"] for each in writes}) == len(writes) == 4


def test_producer_drains_a_machine_and_its_consumer_sees_that(market, tenant, open_console):
    consumer = tenant("consumer", dollars=5)
    lease = consumer.create_lease(models.LeaseCreate(slabs=2, spread=2, duration_seconds=3600))
    eventually(lambda: all(grant.slab_ids for grant in consumer.lease(lease.id).grants))
    tab = open_console(market.producer(1).token)
    tab.follow("Fleet")
    expect(tab.rows("Machines")).to_have_count(1)
    tab.follow("producer-2")
    expect(tab.figure("Reputation")).to_have_text("0.90")
    expect(tab.page.get_by_role("slider", name="Memory composition")).to_have_attribute(
        "aria-valuetext", re.compile("In use .+ Silo 0, Harvested 0, Leased 64 MiB, Free .+")
    )
    expect(tab.card("Forecast against actual")).to_be_visible()
    tab.press("Drain")
    tab.confirm("Drain machine", {"Notice": "1 s"})
    expect(tab.state).to_have_text("Draining")
    eventually(lambda: any(event.type == "grant.revoked" for event in consumer.events()))
    tab.follow("Earnings")
    expect(tab.fact("Revocations caused")).to_have_text("1")

    tab = open_console(consumer.token)
    tab.follow("Leases")
    expect(tab.figure("Revocations this month")).to_have_text("1")
    tab.follow("See what was taken back", "Activity")
    expect(tab.rows("Events").first).to_contain_text("Memory revoked64 MiB")
    consumer.release_lease(lease.id)


def test_a_forecast_is_drawn_with_gaps_for_silence(market, connect, open_console):
    """The reply is made up, since a real one takes hours to fill."""
    start = datetime(2027, 1, 1, tzinfo=UTC)
    points = [
        models.ForecastPoint(
            at=start + timedelta(minutes=minutes),
            free_bytes=3 * GIB,
            actual_bytes=2 * GIB if minutes < 100 else None,
            forecast_bytes=GIB,
        )
        for minutes in (0, 20, 40, 45, 50, 120, 125)
    ]
    machine = market.producer(0)
    tab = open_console(machine.token, timezone_id="Asia/Kolkata")
    made_up = {"points": [point.model_dump(mode="json") for point in points], "shortfall": 0.004}
    reply = connect(machine.token).producer_forecast(machine.id).model_dump(mode="json") | made_up
    tab.page.route("**/forecast?*", lambda route: route.fulfill(json=reply))
    tab.visit(f"fleet/{machine.id}", "producer-1")
    expect(tab.card("Forecast against actual")).to_contain_text("0.4%, against a risk of 1%")
    chart = tab.page.get_by_role("slider", name="Forecast against actual")
    chart.press("Home")
    expect(chart).to_have_attribute(
        "aria-valuetext", "Jan 1, 05:30:00: Free 3 GiB, Stayed free 2 GiB, Forecast 1 GiB"
    )
    assert [line.get_attribute("d").count("M") for line in chart.locator(".line").all()] == [
        2,
        1,
        2,
    ]


def test_operator_funds_an_account_and_gets_the_chargeback(market, operator, open_console):
    tab = open_console(market.operator_token)
    tab.follow("Accounts")
    tab.press("New account")
    tab.confirm("Create account", {"Name": "Search"})
    tab.wait_for("Search")
    tab.press("Deposit")
    tab.confirm("Record deposit", {"Amount": "1,5"})
    expect(tab.dialog).to_contain_text("Write dollars like")
    tab.confirm("Record deposit", {"Amount": "$1,000.000000001", "Memo": "Invoice 7"})
    expect(tab.rows("Ledger").first).to_contain_text("DepositInvoice 7")
    (account,) = [each for each in operator.accounts() if each.name == "Search"]
    assert format_usd(account.balance_nanousd) == "$1,000.000000001"

    tab.expects_failed_requests = True
    tab.press("Pay out")
    tab.confirm("Record payout", {"Amount": "2000"})
    expect(tab.dialog.get_by_role("alert")).to_contain_text("pay out no more than that")
    tab.confirm("Record payout", {"Amount": "990"})
    expect(tab.figure("Balance")).to_have_text("$10.00")
    tab.press("Edit budget")
    tab.confirm("Save budget", {"Monthly allowance": "40", "Warn below": "50"})
    expect(tab.figure("Balance")).to_have_text("$40.00")
    tab.follow("Accounts")
    expect(tab.rows("Low balances")).to_contain_text(["$40.00 left, below the threshold of $50.00"])

    tab.follow("Statements")
    expect(tab.rows("Chargeback").filter(has_text="Search")).to_contain_text("$1,030.00$990.00")
    assert account.id in [row["account_id"] for row in tab.download_csv()]
    tab.follow("Audit log")
    expect(tab.rows("Audit log").nth(1)).to_contain_text("Record payout amount $990.00Search")
    tab.press("Refused")
    expect(tab.rows("Audit log").first).to_contain_text("Insufficient funds")


def test_operator_enrols_machines_and_revokes_the_token(market, tenant, connect, open_console):
    account = tenant("producer", "Web").account()
    tab = open_console(market.operator_token, permissions=["clipboard-read", "clipboard-write"])
    tab.visit(f"accounts/{account.id}", "Web")
    tab.press("New token")
    tab.dialog.get_by_label("Role").select_option("enrolment")
    tab.confirm("Issue token", {"Name": "autoscaling"})
    line = tab.dialog.get_by_role("group", name="Run on each machine")
    line.get_by_role("button").click()
    expect(line).to_contain_text("Copied")
    *command, secret = tab.page.evaluate("navigator.clipboard.readText()").split()
    assert command == ["sudo", "memtrade", "producer", "join", market.url]
    assert connect(secret).enrol(models.Enrolment(name="web-1")).account_id == account.id
    tab.confirm("Done")
    expect(tab.page.locator("body")).not_to_contain_text(secret)

    row = tab.rows("Tokens").filter(has_text="autoscaling")
    row.get_by_role("button", name="Revoke").click()
    tab.confirm("Revoke token")
    expect(row).to_contain_text("Revoked")
    with pytest.raises(Unauthorized):
        connect(secret).own_token()


def test_operator_pauses_and_resumes_an_accounts_machines(market, operator, open_console):
    machine_id = market.producer(0).id
    tab = open_console(market.operator_token)
    tab.follow("Fleet")
    tab.follow("producer-1")
    tab.press("Pause account's machines")
    tab.confirm("Pause machines")
    expect(tab.state).to_have_text("Paused")
    assert operator.producer(machine_id).free_slabs == 0
    tab.press("Resume account's machines")
    tab.confirm("Resume machines")
    expect(tab.state).to_have_text("Active")
    eventually(lambda: operator.producer(machine_id).free_slabs)


def test_a_long_fleet_is_paged_and_searched(tenant, open_console):
    owner = tenant("producer")
    tab = open_console(owner.token)
    tab.follow("Fleet")
    expect(tab.card("Machines")).to_contain_text("No machines yet")
    for number in range(30):
        request = models.ProducerRegister(name=f"node-{number:02}", address="127.0.0.1:1")
        owner.remove_producer(owner.register_producer(request).id)
    tab.page.reload()
    expect(tab.rows("Machines")).to_have_count(25)
    tab.press("Next")
    expect(tab.rows("Machines")).to_contain_text([f"node-{number}" for number in range(25, 30)])
    tab.press("Previous")
    expect(tab.rows("Machines").first).to_contain_text("node-00")
    tab.press("Next")
    search = tab.page.get_by_role("searchbox")
    for text, count in ("NODE-03", 1), ("node", 25):
        search.fill(text)
        search.press("Enter")
        expect(tab.rows("Machines")).to_have_count(count)
    tab.press("Next")
    expect(tab.rows("Machines")).to_have_count(5)
    tab.page.get_by_label("State").select_option("lost")
    expect(tab.card("Machines")).to_contain_text("No machine matches")
