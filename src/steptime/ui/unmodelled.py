"""What a dropped config sets that no field holds. The link carries it, so a shared case is no surer than the first."""

from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from steptime.api.bounds import qualified
from steptime.formats.configs.effects import Effect
from steptime.formats.configs.read import TrainingConfig
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Cell, Result

_MAY_NAME_FILES = {"model", "device", "trace"}


class Unmodelled(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    effects: dict[str, Effect] = {}
    cautions: tuple[str, ...] = ()
    #: The config's own values of the fields that settle an effect once they are changed.
    fields: dict[str, Cell] = {}

    @classmethod
    def of_config(cls, config: TrainingConfig) -> Self:
        settling = (effect.settled_by for effect in config.effects.values() if effect.settled_by)
        fields = {name: config.fields.get(name) for name in settling}
        return cls.model_validate({"effects": config.effects, "cautions": config.cautions, "fields": fields})

    @classmethod
    def of_text(cls, text: str) -> Self:
        try:
            return cls.model_validate_json(text or "{}")
        except ValidationError:
            raise SteptimeError("the link's list of unmodelled settings is damaged; drop the config again") from None

    def as_text(self) -> str:
        """Empty where there is nothing to carry."""
        return self.model_dump_json(exclude_defaults=True) if self.effects or self.cautions else ""

    def qualify(self, result: Result) -> Result:
        """As `--from-config` does."""
        return qualified(result, self.effects, self.cautions, self.fields)

    @model_validator(mode="after")
    def _names_no_file(self) -> Self:
        for effect in self.effects.values():
            if _MAY_NAME_FILES & {*effect.least.changes, *effect.most.changes}:
                raise ValueError("an effect cannot change the model, the device or the trace")
        return self
