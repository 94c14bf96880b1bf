/* Usage: quarter_hot MIB. Fills that much memory, then keeps every fourth page hot.
 * SIGUSR1 makes access uniform. SIGTERM checks every word and exits. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE_WORDS 512

static volatile sig_atomic_t stride = 4, stopping;

static void on_signal(int number)
{
	if (number == SIGUSR1)
		stride = 1;
	else
		stopping = 1;
}

static uint64_t pattern(size_t word)
{
	return (word + 1) * 0x9e3779b97f4a7c15;
}

int main(int argc, char **argv)
{
	size_t bytes = (argc > 1 ? atol(argv[1]) : 256) << 20;
	size_t words = bytes / 8, pages = words / PAGE_WORDS;
	uint32_t *writes = calloc(pages, sizeof(*writes));
	uint64_t *memory =
		mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (!writes || memory == MAP_FAILED)
		return 2;
	/* With huge pages, every one would have a hot part and none would be cold. */
	madvise(memory, bytes, MADV_NOHUGEPAGE);
	signal(SIGUSR1, on_signal);
	signal(SIGTERM, on_signal);
	for (size_t word = 0; word < words; word++)
		memory[word] = pattern(word);
	puts("ready");
	fflush(stdout);

	while (!stopping) {
		for (size_t page = 0; page < pages; page += stride) {
			memory[page * PAGE_WORDS]++;
			writes[page]++;
		}
		usleep(200000);
	}

	for (size_t word = 0; word < words; word++) {
		uint64_t added = word % PAGE_WORDS ? 0 : writes[word / PAGE_WORDS];

		if (memory[word] != pattern(word) + added) {
			printf("word %zu is wrong\n", word);
			return 1;
		}
	}
	puts("intact");
	return 0;
}
