"""Makes a throwaway authority and a node's certificate, with the commands that docs/security.md gives."""

import shutil
import subprocess

import pytest

KEY = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
COMMANDS = [
    f"req -x509 {KEY} -days 365 -subj /CN=aliquot-ca -keyout ca.key -out ca.pem",
    f"req {KEY} -subj /CN=aliquot-node -keyout node.key -out node.csr",
    "x509 -req -in node.csr -CA ca.pem -CAkey ca.key -CAcreateserial -days 365 -out node.pem",
]


def tls_environment(folder):
    if not shutil.which("openssl"):
        pytest.skip("making a certificate needs the openssl command")
    folder.mkdir(exist_ok=True)
    for command in COMMANDS:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    files = {"CERT": "node.pem", "KEY": "node.key", "CA": "ca.pem"}
    return {f"ALIQUOT_TLS_{part}": str(folder / name) for part, name in files.items()}
