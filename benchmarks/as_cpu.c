// Hides instruction sets from every library in a process, so that all choose their kernels for a
// lesser CPU. Preload it, and set AS_CPU to avx2, avx-vnni or skylake (AVX-512 without VNNI).
// It needs x86-64 Linux on a CPU that can trap CPUID: `cpuid_fault` in /proc/cpuinfo.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

// Feature bits of CPUID's leaf 7: EAX, EBX, ECX and EDX of its subleaves 0 and 1.
typedef unsigned Features[2][4];
static const Features kSkylake = {{0, 0xd0030000}};
static const Features kAvxVnni = {{0}, {0x10}};
// All of AVX-512, AVX10 and AMX, and the 256-bit forms of their instructions.
static const Features kBeyondAvx2 = {{0, 0xdc230000, 0x5842, 0x03c0010c},
                                     {0x00a00030, 0, 0, 0x00080530}};

static Features hidden;
// The trap is a SIGSEGV, so the program's own handler, such as pytest's, is kept for real faults.
static struct sigaction on_fault;

typedef int SetAction(int, const struct sigaction*, struct sigaction*);
static SetAction* set_action;

int sigaction(int number, const struct sigaction* action, struct sigaction* before) {
  if (!set_action) set_action = (SetAction*)dlsym(RTLD_NEXT, "sigaction");
  if (number != SIGSEGV) return set_action(number, action, before);
  const struct sigaction old = on_fault;
  if (action) on_fault = *action;
  if (before) *before = old;
  return 0;
}

static long AllowCpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void AnswerCpuid(int number, siginfo_t* info, void* context) {
  greg_t* registers = ((ucontext_t*)context)->uc_mcontext.gregs;
  if (info->si_code != SI_KERNEL || memcmp((void*)registers[REG_RIP], "\x0f\xa2", 2)) {
    const struct sigaction own = on_fault;
    if (own.sa_handler == SIG_DFL || own.sa_handler == SIG_IGN) {
      signal(number, SIG_DFL), raise(number);
    } else {
      own.sa_sigaction(number, info, context);  // A plain handler ignores the last two.
    }
    return;
  }
  const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  const int order[] = {REG_RAX, REG_RBX, REG_RCX, REG_RDX};
  unsigned answer[4];
  AllowCpuid(1);
  __cpuid_count(leaf, subleaf, answer[0], answer[1], answer[2], answer[3]);
  AllowCpuid(0);
  for (int i = 0; i < 4; ++i) {
    registers[order[i]] = answer[i] & ~(leaf == 7 && subleaf < 2 ? hidden[subleaf][i] : 0);
  }
  registers[REG_RIP] += 2;
}

static void Refuse(const char* reason) {
  fprintf(stderr, "as_cpu: %s\n", reason);
  exit(2);
}

__attribute__((constructor)) static void Start(void) {
  static const Features none;
  const char* name = getenv("AS_CPU") ?: "";
  const Features* kept = !strcmp(name, "avx2")       ? &none
                         : !strcmp(name, "avx-vnni") ? &kAvxVnni
                         : !strcmp(name, "skylake")  ? &kSkylake
                                                     : NULL;
  if (!kept) Refuse("set AS_CPU to avx2, avx-vnni or skylake.");
  for (int subleaf = 0; subleaf < 2; ++subleaf) {
    unsigned has[4] = {0};
    __get_cpuid_count(7, subleaf, has, has + 1, has + 2, has + 3);
    for (int i = 0; i < 4; ++i) {
      if ((*kept)[subleaf][i] & ~has[i]) Refuse("this CPU has less than AS_CPU names. Try avx2.");
      hidden[subleaf][i] = kBeyondAvx2[subleaf][i] & ~(*kept)[subleaf][i];
    }
  }
  set_action = (SetAction*)dlsym(RTLD_NEXT, "sigaction");
  set_action(SIGSEGV, &(struct sigaction){.sa_sigaction = AnswerCpuid, .sa_flags = SA_SIGINFO}, 0);
  if (AllowCpuid(0)) Refuse("this machine cannot trap CPUID. Use one that lists cpuid_fault.");
}
