"""The offline builder: assigns SIDs to a whole catalog. `pipeline.py` lists the steps."""

from sidstream.core.build.codebooks import fit_codebooks
from sidstream.core.build.collaborative import CollaborativeEmbeddings
from sidstream.core.build.dataset import Dataset
from sidstream.core.build.pipeline import build, rebuild
from sidstream.core.build.progress import Progress
from sidstream.core.build.warm_start import PreviousVersion

__all__ = ["CollaborativeEmbeddings", "Dataset", "PreviousVersion", "Progress", "build", "fit_codebooks", "rebuild"]
