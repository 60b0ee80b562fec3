"""An OpenTelemetry span for each guarded call, once the application has set up tracing."""

import re
import sys
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from bytebudget.formats.base import Format
from bytebudget.formats.draft import Json
from bytebudget.guard.call import Call
from bytebudget.history.model import History
from bytebudget.limits.settings import Settings

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_COUNTS = {
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read_tokens": "cache_read.input_tokens",
    "cache_write_tokens": "cache_write.input_tokens",
}
_PROVIDERS = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_MODEL_CLIENTS = re.compile("openai|anthropic|genai|generativeai|vertex|bedrock|botocore|litellm")
_inside_model_call: WeakSet["Span"] = WeakSet()
_EVENT_FIGURES = (
    "reason",
    "count",
    "bytes_before",
    "bytes_after",
    "trigger",
    "source",
    "cache_lost",
)


def start_span(call: Call) -> "Span | None":
    # An application that traces has imported it, and set a provider. Others pay nothing.
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or type(provider := trace.get_tracer_provider()) in (
        trace.ProxyTracerProvider,
        trace.NoOpTracerProvider,
    ):
        return None
    model, name = call.history.frame.model, call.provider
    span: Span = provider.get_tracer("bytebudget").start_span(f"bytebudget {model}".strip())
    outer = getattr(trace.get_current_span(), "attributes", None) or {}
    if outer.get("gen_ai.operation.name") in ("chat", "generate_content"):
        _inside_model_call.add(span)
    _set(
        span,
        {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": name and _PROVIDERS.get(name, name),
            "gen_ai.request.model": model,
            "server.address": call.endpoint.host.partition(":")[0] or None,
            "bytebudget.strategy": call.settings.strategy,
            "bytebudget.bytes.given": call.history.bytes,
        },
    )
    return span


def load_usage_reader() -> None:
    """Slow the first time, so it is done where that holds up no event loop."""
    import bytebudget.cache.prices  # noqa: F401


def is_reader_missing() -> bool:
    return "bytebudget.cache.prices" not in sys.modules


def end_span(
    span: "Span", call: Call, sent: History, settings: Settings, format: Format, usage: Json | None
) -> None:
    from bytebudget.cache.prices import read_tokens

    counts = read_tokens(usage, format.name, call.endpoint.host, call.provider) if usage else {}
    # Backends add up these attributes over a trace's spans, so only one span may have them.
    prefix = "bytebudget.usage." if _is_counted_elsewhere(span) else "gen_ai.usage."
    _set(span, {"bytebudget.bytes.sent": sent.bytes, "bytebudget.limit": settings.limit})
    _set(span, {prefix + name: counts.get(key) for key, name in _COUNTS.items()})
    _end(span, call)


def _is_counted_elsewhere(span: "Span") -> bool:
    """Whether another instrumentation traces model calls."""
    base = sys.modules.get("opentelemetry.instrumentation.instrumentor")
    kinds = base.BaseInstrumentor.__subclasses__() if base else ()
    return span in _inside_model_call or any(
        _MODEL_CLIENTS.search(kind.__module__)
        and getattr(kind._instance, "is_instrumented_by_opentelemetry", False)
        for kind in kinds
    )


def _end(span: "Span", call: Call) -> None:
    span.set_attribute("bytebudget.actions", [event.kind for event in call.events])
    for event in call.events:
        figures = {name: getattr(event, name) for name in _EVENT_FIGURES}
        span.add_event(f"bytebudget.{event.kind}", _given(figures))
    span.end()


def fail_span(span: "Span", call: Call, error_type: str) -> None:
    """Only the error's type is kept: its message could quote the conversation."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", error_type)
    span.set_status(StatusCode.ERROR)
    _end(span, call)


def _set(span: "Span", attributes: dict[str, Any]) -> None:
    span.set_attributes(_given(attributes))


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
