/* hot_part SIZE_MIB HOT_MIB: fills SIZE, then keeps reading the first HOT of it.
 * On SIGTERM it checks every page, and exits 0 only if all are intact. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE_WORDS (4096 / sizeof(size_t))

static volatile sig_atomic_t stopping;

static void stop(int number)
{
	stopping = number;
}

static int is_intact(const volatile size_t *memory, size_t pages)
{
	for (size_t page = 0; page < pages; page++)
		if (memory[page * PAGE_WORDS] != page + 1)
			return 0;
	return 1;
}

/* A page is marked as referenced only on a TLB miss, and an emulator's TLB can hold the whole hot
 * part, as no real one can. Unmapping this many pages makes the kernel flush it. */
static void flush_tlb(void)
{
	size_t length = 64 * 4096;

	munmap(mmap(NULL, length, PROT_READ | PROT_WRITE,
		    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0), length);
}

int main(int argc, char **argv)
{
	if (argc != 3)
		return 2;
	size_t pages = atol(argv[1]) * 256, hot_pages = atol(argv[2]) * 256;
	size_t *memory = mmap(NULL, pages * 4096, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (memory == MAP_FAILED)
		return 2;
	madvise(memory, pages * 4096, MADV_NOHUGEPAGE);
	for (size_t page = 0; page < pages; page++)
		memory[page * PAGE_WORDS] = page + 1;
	signal(SIGTERM, stop);
	puts("ready");
	fflush(stdout);
	while (!stopping && is_intact(memory, hot_pages)) {
		flush_tlb();
		usleep(100000);
	}
	return !is_intact(memory, pages);
}
