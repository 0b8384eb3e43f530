from paceline.worker.spec.families.settings import DecoderSettings
from paceline.worker.spec.model import DenseMlp, ModelConfig


class Llama(DecoderSettings):
    def describe(self) -> ModelConfig:
        return self.decoder(DenseMlp(self.intermediate_size))
