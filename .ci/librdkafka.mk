# librdkafka's own build always passes -g -O2, which takes minutes. Follow Cargo's profile instead.
# CFLAGS in the environment would do too, but would also change every other C library.
ifeq ($(CARGO_PKG_NAME),rdkafka-sys)
override CFLAGS += $(if $(filter 0,$(OPT_LEVEL)),-O0) $(if $(filter false,$(DEBUG)),-g0)
endif
