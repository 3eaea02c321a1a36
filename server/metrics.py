"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("oneread_requests", "Replies sent.", ["route", "status"], registry=registry)
        self.seconds = Histogram(
            "oneread_phase_seconds", "Time in each phase of a call.", ["phase"], buckets=SECONDS, registry=registry
        )
        self.tokens = Counter("oneread_input_tokens", "Tokens computed.", registry=registry)
        self.questions = Counter("oneread_questions", "Questions answered.", registry=registry)
        self.queued = Gauge("oneread_queued", "Work admitted and not yet answered.", ["unit"], registry=registry)
        self.ready = Gauge("oneread_ready", "1 while /health says ready.", registry=registry)
        self.model = Gauge("oneread_model_info", "The model being served.", ["model", "fingerprint"], registry=registry)
