"""Signing in and out, and what the console does when the broker or the token fails."""

from playwright.sync_api import expect

from memtrade_protocol.units import NANOUSD_PER_USD


def test_a_link_signs_in_and_leaves_no_token_behind(market, open_console):
    tab = open_console(market.consumer_token)
    assert tab.page.url == f"{market.url}/"
    sections = tab.page.get_by_role("navigation", name="Sections").get_by_role("link")
    expect(sections).to_have_text(["Market", "Leases", "Billing", "Activity"])
    tab.visit("accounts", "Not found")
    tab.page.goto(market.sign_in_link(market.operator_token))
    expect(sections.last).to_have_text("Audit log")
    assert tab.page.url == f"{market.url}/"
    tab.press("Sign out")
    expect(tab.page.get_by_label("Token")).to_have_value("")
    assert tab.page.evaluate("sessionStorage.length + localStorage.length") == 0


def test_the_form_says_why_a_token_is_refused(tenant, open_console):
    tab = open_console()
    tab.expects_failed_requests = True
    for token, reason in [
        ("mt_wrong", "unknown or revoked"),
        ("“mt_”", "not a token"),
        (tenant("enrolment").token, "for machines"),
    ]:
        tab.page.get_by_label("Token").fill(token)
        tab.press("Sign in")
        expect(tab.page.get_by_role("alert")).to_contain_text(reason)


def test_a_token_crosses_plain_http_only_when_allowed(market, open_console):
    tab = open_console(url=market.url.replace("127.0.0.1", "broker.test"))
    tab.page.goto(f"{tab.url}/#token={market.consumer_token}")
    expect(tab.page.get_by_label("Token")).to_have_value(market.consumer_token)
    tab.press("Sign in")
    expect(tab.page.get_by_role("alert")).to_contain_text("https://")
    assert not [request for request in tab.requests if "/v1/" in request.url]
    tab.page.get_by_label("Send it anyway").check()
    tab.press("Sign in")
    tab.wait_for("Market")
    # Chromium says that this header counts only over HTTPS.
    tab.errors = [error for error in tab.errors if "Cross-Origin-Opener-Policy" not in error]


def test_a_revoked_token_is_signed_out(operator, tenant, open_console):
    consumer = tenant("consumer")
    tab = open_console(consumer.token)
    tab.expects_failed_requests = True
    tab.visit("leases/lease_none", "Lease")
    expect(tab.page.get_by_role("alert")).to_contain_text("Not found")
    operator.revoke_token(consumer.own_token().id)
    tab.page.goto(f"{tab.url}/#/leases")
    expect(tab.page.get_by_role("alert")).to_contain_text("Your token has been revoked")
    assert tab.page.evaluate("sessionStorage.length") == 0


def test_a_deposit_whose_reply_is_lost_happens_once(market, tenant, open_console):
    consumer = tenant("consumer")
    tab = open_console(market.operator_token)
    tab.expects_failed_requests = True
    tab.visit(f"accounts/{consumer.account().id}", "tenant")
    tab.page.route("**/deposits", lambda route: (route.fetch(), route.abort()), times=1)
    tab.press("Deposit")
    tab.confirm("Record deposit", {"Amount": "7"})
    expect(tab.dialog.get_by_role("alert")).to_contain_text("safe to try again")
    assert consumer.account().balance_nanousd == 7 * NANOUSD_PER_USD
    tab.confirm("Record deposit")
    expect(tab.dialog).to_have_count(0)
    assert consumer.account().balance_nanousd == 7 * NANOUSD_PER_USD


def test_the_last_figures_stay_while_the_broker_is_down(market, open_console):
    tab = open_console(market.consumer_token)
    tab.expects_failed_requests = True
    market.stop_broker()
    try:
        expect(tab.page.get_by_role("alert")).to_contain_text("The broker does not answer")
        expect(tab.figure("Price per GiB-hour")).to_have_text("$0.000400")
        tab.follow("Leases")
        expect(tab.page.get_by_role("alert")).to_contain_text("could not be loaded")
    finally:
        market.start_broker()
    expect(tab.figure("Balance")).to_have_text("$100.00")
    expect(tab.page.get_by_role("alert")).to_have_count(0)
