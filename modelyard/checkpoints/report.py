"""The gate's findings, and the verdict that its limits draw from them."""

from modelyard.checkpoints.config import GateLimits, Profile
from modelyard.core.schema import Section


class Measurement(Section):
    """One profile, as its engine runs it, against the unquantized model."""

    profile: Profile
    size_bytes: int
    kl_divergence: float | None = None
    """Mean over positions, in nats. None where there is no unquantized model to compare with."""
    top_token_agreement: float | None = None
    tokens: int = 0
    wrong_text: str | None = None
    """How the engine's text for a token differs from the tokenizer's, if it does for any."""

    def is_too_big(self, limits: GateLimits) -> bool:
        return limits.max_size_gb is not None and self.size_bytes > limits.max_size_gb * 1e9

    def faults(self, limits: GateLimits) -> list[str]:
        faults = [self.wrong_text] if self.wrong_text else []
        if self.kl_divergence is not None and self.kl_divergence > limits.max_kl_divergence:
            faults.append(f"gate.max_kl_divergence is {limits.max_kl_divergence:g}")
        if self.top_token_agreement is not None and self.top_token_agreement < limits.min_top_token_agreement:
            faults.append(f"gate.min_top_token_agreement is {limits.min_top_token_agreement:g}")
        if self.is_too_big(limits):
            faults.append(f"gate.max_size_gb is {limits.max_size_gb:g}")
        return faults

    def figures(self) -> str:
        size = (
            f"{self.size_bytes / 1e9:.2f} GB" if self.size_bytes >= 1e9 else f"{self.size_bytes / 1e6:.1f} MB"
        )
        if self.kl_divergence is None:
            return f"{size}, with no unquantized model to compare with"
        agreement = f"top-token agreement {self.top_token_agreement:.1%}"
        return f"KL divergence {self.kl_divergence:.3g}, {agreement}, {size}"


class GateReport(Measurement):
    """The stored checkpoint's measurement, with the verdict."""

    passed: bool
    message: str
    text: str
    """What the models were compared on."""
    others: list[Measurement]
    """The other profiles that were tried."""


def judge(kept: Measurement, others: list[Measurement], limits: GateLimits, text: str) -> GateReport:
    faults = kept.faults(limits)
    message = f"Profile {kept.profile} passed the gate: {kept.figures()}."
    if faults:
        message = (
            f"Profile {kept.profile} was refused by the gate: {kept.figures()}, but {' and '.join(faults)}. "
            + _advice([kept, *others], limits)
        )
    return GateReport(**kept.model_dump(), passed=not faults, message=message, text=text, others=others)


def _advice(tried: list[Measurement], limits: GateLimits) -> str:
    if tried[0].wrong_text:
        return (
            "Its replies would be garbled at any profile. Set `engine: transformers`, and please report it."
        )
    if passing := next((trial for trial in tried if not trial.faults(limits)), None):
        return f"Use `quantization: {passing.profile}`, which passes: {passing.figures()}."
    if any(trial.profile == "none" and trial.faults(GateLimits()) for trial in tried):
        return (
            "The model differs even unquantized, so the conversion is at fault and not the rounding. "
            "Try another `engine`, such as transformers, and please report it."
        )
    rest = "".join(f" {trial.profile}: {trial.figures()}." for trial in tried[1:])
    return f"No profile meets all limits, so loosen them or use another model.{rest}"
