#include "status.h"

int pdt_abi() { return PDT_ABI; }
const char* pdt_error() { return pdt::message; }
