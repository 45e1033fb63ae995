"""Second derivations, written from the text of the operators' schemas in plain Python. They import nothing of refrt's.

They cover the operators for which some case has no other witness, or is contradicted by one. Each runs on every case
of its operator, so the cases that peers confirm also test the derivation.
"""

from tests.conformance.witnesses.derivations import arithmetic, casts, images, layers, learning, movement, programs
from tests.conformance.witnesses.derivations.evaluator import Derivation

__all__ = ["Derivation", "arithmetic", "casts", "images", "layers", "learning", "movement", "programs"]
