from modelyard.core.reporting import Reporter


class Recorder(Reporter):
    def __init__(self):
        self.warnings, self.infos = [], []

    def info(self, message):
        self.infos.append(message)

    def warn(self, message):
        self.warnings.append(message)
