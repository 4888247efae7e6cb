"""Where Tuneloft keeps things, and its secrets."""

import hashlib
import hmac
import os
import secrets
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path

from .errors import InputError
from .files import as_text, atomic_write, typed_path


@dataclass(frozen=True)
class Home:
    root: Path
    # Apart from the root, so that a cluster can share it while the database stays on a local disk.
    jobs: Path

    @classmethod
    def from_environment(cls) -> "Home":
        root = typed_path(os.environ.get("TUNELOFT_HOME") or user_data_path("tuneloft")).resolve()
        jobs = typed_path(os.environ.get("TUNELOFT_JOBS") or root / "jobs").resolve()
        for variable, folder in (("TUNELOFT_HOME", root), ("TUNELOFT_JOBS", jobs)):
            if (name := as_text(str(folder))) != str(folder):
                raise InputError(
                    f"The path {name} is not UTF-8. Set {variable} to one that is, or rename it."
                )
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        jobs.mkdir(parents=True, exist_ok=True)
        return cls(root, jobs)

    @property
    def database(self) -> Path:
        return self.root / "tuneloft.db"

    @property
    def datasets(self) -> Path:
        return self.root / "datasets"

    @property
    def cache(self) -> Path:
        """Whatever is here can be rebuilt: tokens, adapter folders, compiled kernels."""
        return self.root / "cache"

    def access_token(self) -> str:
        if fixed := os.environ.get("TUNELOFT_TOKEN"):
            return fixed
        path = self.root / "access-token"
        if not path.exists():
            _write_secret(path, secrets.token_urlsafe(32))
        return path.read_text().strip()

    def chat_key(self) -> str:
        """Opens /v1 and nothing else. It changes with the access token, and does not give that away."""
        return "chat-" + hmac.new(self.access_token().encode(), b"chat", "sha256").hexdigest()[:40]

    def hub_token(self) -> str | None:
        return _read_secret(self.root / "hub-token")

    def save_hub_token(self, token: str) -> None:
        _write_secret(self.root / "hub-token", token.strip())

    def wandb_key(self) -> str | None:
        return _read_secret(self.root / "wandb-key")

    def save_wandb_key(self, key: str) -> None:
        _write_secret(self.root / "wandb-key", key.strip())

    def endpoint_key(self, origin: str) -> str | None:
        return _read_secret(self._endpoint_key_file(origin))

    def save_endpoint_key(self, origin: str, key: str) -> None:
        """An empty key forgets the saved one."""
        if key.strip():
            _write_secret(self._endpoint_key_file(origin), key.strip())
        else:
            self._endpoint_key_file(origin).unlink(missing_ok=True)

    def _endpoint_key_file(self, origin: str) -> Path:
        return self.root / f"endpoint-key-{hashlib.sha256(origin.encode()).hexdigest()[:32]}"


def _read_secret(path: Path) -> str | None:
    return path.read_text() if path.exists() else None


def _write_secret(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.touch(mode=0o600, exist_ok=False)
        partial.write_text(text)
