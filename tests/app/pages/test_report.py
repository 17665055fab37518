"""A page is made only for a kind of certificate that this version knows."""

import html

import pytest

from certmark import CheckError
from certmark_app.pages.report import render_comparison, render_report
from certmark_app.problems import answer_to
from certmark_app.views import certificate_view
from certmark_core.claims.registry import sentence_of
from certmark_store.tables import Certificate


@pytest.fixture(scope="module")
def certificate(installation):
    certificate_id = installation.certify().certificate_id
    with installation.store.database.read() as session:
        return certificate_view(session.get_one(Certificate, certificate_id))


def test_the_report_words_the_claim_as_the_terminal_does(certificate):
    start = sentence_of(certificate).partition(" in l2")[0]
    assert "keeps at least half of the 40 triggers" in start
    assert start in html.unescape(render_report(certificate, []))


@pytest.mark.parametrize(
    "use",
    [sentence_of, lambda each: render_report(each, []), lambda each: render_comparison([each])],
)
def test_an_unknown_statement_is_not_taken_for_a_watermark(certificate, use):
    with pytest.raises(CheckError, match="but a 'urn:other'") as raised:
        use(certificate.model_copy(update={"predicate_type": "urn:other"}))
    assert answer_to(raised.value).status_code == 422
