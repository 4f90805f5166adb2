#!/usr/bin/env bash
# Compile vLLM's own CPU kernels from its unpacked sdist, without CMake or oneDNN.
#
# usage: build_kernels.sh SDIST_DIR VENV_PYTHON OUT_DIR     writes OUT_DIR/_C_AVX2.abi3.so
set -euo pipefail
SDIST=$(realpath "$1")
PY=$(realpath -s "$2")
OUT=$(realpath -m "$3")
CORES=$(nproc --all)

# Work on a copy, so the sdist stays as it was.
mkdir -p "$OUT"
cp -r "$SDIST"/csrc/{cpu,core} "$SDIST"/csrc/*.h "$OUT"
[[ ! -d $SDIST/csrc/attention ]] || cp -r "$SDIST/csrc/attention" "$OUT"
cd "$OUT/cpu"

# Attention templates dominate the build time: keep head sizes 64 and 128 only.
sed -i -e 's/^HEAD_DIMS_32 = .*/HEAD_DIMS_32 = [64, 128]/' \
    -e 's/^HEAD_DIMS_16 = .*/HEAD_DIMS_16 = []/' generate_cpu_attn_dispatch.py
"$PY" generate_cpu_attn_dispatch.py

"$PY" - <<'EOF'
import pathlib
import re

path = pathlib.Path("torch_bindings.cpp")
# Leave out the operators that need oneDNN.
guard = r"(// Quantization\n)#if defined\(__AVX512F__\).*?defined\(__s390x__\)\n"
text, found = re.subn(guard, r"\1#if 0\n", path.read_text(), count=1, flags=re.S)
assert found, "torch_bindings.cpp is not as expected"
# Register the native top-k/top-p operators, which x86 otherwise takes from Triton.
path.write_text(text.replace("#if !defined(__x86_64__) && !defined(_M_X64)", "#if 1"))
EOF

cat >Makefile <<'EOF'
SOURCES = cpu_attn torch_bindings utils block_table input_batch sampling_kernels \
          topk_topp_sampler activation layernorm pos_encoding cpu_isa mla_decode \
          mamba_cpu spec_decode_utils fp8_quant cpu_fused_moe \
          dynamic_4bit_int_moe_cpu sgl-kernels/fla $(basename $(wildcard topk_topp_exact.cpp))
FLAGS = -std=gnu++20 -O2 -fPIC -fopenmp -w \
        -mf16c -mfma -mavx2 \
        -DNDEBUG -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DVLLM_STANDALONE_CPU_MRV2 \
        -DTORCH_EXTENSION_NAME=_C_AVX2 -DPy_LIMITED_API=3 -I.. -I. \
        -I"$(TORCH)/include" -I"$(TORCH)/include/torch/csrc/api/include" -I"$(PYTHON_INCLUDE)"

../_C_AVX2.abi3.so: $(SOURCES:=.o)
	@$(CXX) -shared -fopenmp -o $@ $^ -L"$(TORCH)/lib" -ltorch -ltorch_cpu -lc10

# Every source includes torch's headers: parse them once.
pch.h.gch:
	@echo '#include <torch/all.h>' >pch.h
	@$(CXX) $(FLAGS) -x c++-header pch.h -o $@

%.o: %.cpp pch.h.gch
	@echo "  $<"
	@$(CXX) $(FLAGS) -include pch.h -c $< -o $@
EOF
make -j"${JOBS:-$((CORES < 4 ? CORES : 4))}" \
    TORCH="$("$PY" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/torch" \
    PYTHON_INCLUDE="$("$PY" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
