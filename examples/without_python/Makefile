# make MODEL=model.pt2 TOKENS="101 2307 102" run
#
# Python is used only to find the libraries. On a machine without Python, set TORCH to a libtorch
# of the version that made the export, and KERNELS to a copy of asp's _C.abi3.so.
PYTHON ?= python3
FOLDER_OF = $(shell $(PYTHON) -c "import importlib.util as u; print(*u.find_spec('$1').submodule_search_locations)")
TORCH ?= $(call FOLDER_OF,torch)
KERNELS ?= $(call FOLDER_OF,asp)/_C.abi3.so

# Only the exported model calls the kernels, so the linker would drop them without --no-as-needed.
encode: encode.cpp
	$(CXX) -std=c++20 -I"$(TORCH)/include" $< -o $@ -Wl,--no-as-needed "$(KERNELS)" \
		-L"$(TORCH)/lib" -Wl,-rpath,"$(TORCH)/lib" -ltorch -ltorch_cpu -lc10

.PHONY: run
run: encode
	@./encode "$(MODEL)" $(TOKENS)
