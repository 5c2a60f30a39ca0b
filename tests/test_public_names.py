import subprocess
import sys


def test_every_public_name_imports_without_torch():
    program = "import sys; sys.modules['torch'] = None; from steptime import *; print(predict.__name__)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.stdout == "predict\n", done.stderr
