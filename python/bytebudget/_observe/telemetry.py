"""An OpenTelemetry span for each guarded call, once the application has set up tracing."""

import re
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from bytebudget._formats.base import Format
from bytebudget._formats.draft import Json
from bytebudget._plan.call import Call
from bytebudget._plan.planner import Plan
from bytebudget.events import Event

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_USAGE_READER = "bytebudget._observe.prices"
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
_EVENT_FIELDS = (
    "reason",
    "count",
    "bytes_before",
    "bytes_after",
    "trigger",
    "source",
    "cache_lost",
)


def _provider() -> Any:
    # An application that traces has imported it, and set a provider. Others pay nothing.
    if not (trace := sys.modules.get("opentelemetry.trace")):
        return None
    provider = trace.get_tracer_provider()
    return (
        None
        if type(provider) in (trace.ProxyTracerProvider, trace.NoOpTracerProvider)
        else provider
    )


def is_cold() -> bool:
    """Whether the next span has yet to load the reader of usage, which takes long."""
    return _USAGE_READER not in sys.modules and _provider() is not None


def start_span(call: Call) -> "Span | None":
    if (provider := _provider()) is None:
        return None
    from opentelemetry import trace

    import_module(_USAGE_READER)
    model, name = call.index.envelope.model, call.provider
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
            "bytebudget.bytes.given": call.index.bytes,
        },
    )
    return span


def set_usage(span: "Span", call: Call, plan: Plan, format: Format, usage: Json | None) -> None:
    from bytebudget._observe.prices import read_tokens

    counts = read_tokens(usage, format.name, call.endpoint.host, call.provider) if usage else {}
    # Backends add up these attributes over a trace's spans, so only one span may have them.
    prefix = "bytebudget.usage." if _is_counted_elsewhere(span) else "gen_ai.usage."
    _set(
        span,
        {"bytebudget.bytes.sent": plan.sent.bytes, "bytebudget.limit": plan.state.settings.limit},
    )
    _set(span, {prefix + name: counts.get(key) for key, name in _COUNTS.items()})


def _is_counted_elsewhere(span: "Span") -> bool:
    """Whether another instrumentation traces model calls."""
    base = sys.modules.get("opentelemetry.instrumentation.instrumentor")
    kinds = base.BaseInstrumentor.__subclasses__() if base else ()
    return span in _inside_model_call or any(
        _MODEL_CLIENTS.search(kind.__module__)
        and getattr(kind._instance, "is_instrumented_by_opentelemetry", False)
        for kind in kinds
    )


def end_span(span: "Span", events: list[Event], error_type: str | None = None) -> None:
    """Of an error only the type is kept: its message could quote the conversation."""
    from opentelemetry.trace import StatusCode

    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)
    span.set_attribute("bytebudget.actions", [event.kind for event in events])
    for event in events:
        fields = {name: getattr(event, name) for name in _EVENT_FIELDS}
        span.add_event(f"bytebudget.{event.kind}", _given(fields))
    span.end()


def _set(span: "Span", attributes: dict[str, Any]) -> None:
    span.set_attributes(_given(attributes))


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
