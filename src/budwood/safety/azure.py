"""Azure AI Content Safety."""

import os

from azure.ai.contentsafety import ContentSafetyClient
from azure.ai.contentsafety.models import AnalyzeTextOptions
from azure.core.credentials import AzureKeyCredential
from azure.core.exceptions import HttpResponseError

from budwood.errors import LoadError
from budwood.safety.checker import NoVerdictError, Verdict, windows, worst

WINDOW_CHARACTERS = 10_000  # code points in one call
CATEGORIES = ("Hate", "SelfHarm", "Sexual", "Violence")


class Azure:
    name = "azure"

    def __init__(self, severity: int) -> None:
        """`severity` is the least that fails."""
        endpoint = os.environ.get("CONTENT_SAFETY_ENDPOINT")
        key = os.environ.get("CONTENT_SAFETY_KEY")
        if not endpoint or not key:
            raise LoadError("Set CONTENT_SAFETY_ENDPOINT and CONTENT_SAFETY_KEY.")
        self._severity = severity
        self._client = ContentSafetyClient(endpoint, AzureKeyCredential(key), connection_timeout=10, read_timeout=30)
        self._judge("Hello")  # a wrong key or address stops the start

    def check(self, text: str, prompt: str | None) -> Verdict:
        return worst(self.name, (self._judge(text[start:end]) for start, end in windows(len(text), WINDOW_CHARACTERS)))

    def _judge(self, piece: str) -> Verdict:
        try:
            analysis = self._client.analyze_text(AnalyzeTextOptions(text=piece)).categories_analysis
        except HttpResponseError as error:
            raise NoVerdictError(f"the service answered {error.status_code}") from error
        scores = {str(entry["category"]): entry.severity for entry in analysis or () if entry.severity is not None}
        if not scores.keys() >= set(CATEGORIES):
            raise NoVerdictError("the service left out a category")
        flagged = [category for category, severity in scores.items() if severity >= self._severity]
        return Verdict(self.name, not flagged, flagged, scores)
