/* SPDX-License-Identifier: GPL-2.0-only */
/* Everything that differs between the supported kernels, 6.1 and 6.12. */
#ifndef SILO_COMPAT_H
#define SILO_COMPAT_H

#include "silo.h"

#include <linux/blkdev.h>
#include <linux/file.h>
#include <linux/shrinker.h>
#include <linux/sizes.h>
#include <linux/slab.h>
#include <linux/version.h>

#define SILO_MAX_SECTORS		(SZ_2M >> SECTOR_SHIFT)
#define SILO_MAX_DISCARD_SECTORS	(SZ_1G >> SECTOR_SHIFT)

#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 11, 0)

static struct file *silo_backing_file;

static inline struct block_device *silo_open_backing(const char *path, void *holder)
{
	silo_backing_file = bdev_file_open_by_path(path, BLK_OPEN_READ | BLK_OPEN_WRITE,
						   holder, NULL);
	if (IS_ERR(silo_backing_file))
		return ERR_CAST(silo_backing_file);
	return file_bdev(silo_backing_file);
}

static inline void silo_close_backing(struct block_device *bdev)
{
	fput(silo_backing_file);
}

static inline struct gendisk *silo_alloc_disk(struct block_device *bdev)
{
	struct queue_limits limits = {
		.logical_block_size	= PAGE_SIZE,
		.physical_block_size	= PAGE_SIZE,
		.max_hw_sectors		= SILO_MAX_SECTORS,
		.max_hw_discard_sectors	= SILO_MAX_DISCARD_SECTORS,
		.discard_granularity	= PAGE_SIZE,
		.dma_alignment		= bdev_dma_alignment(bdev),
		.features		= BLK_FEAT_WRITE_CACHE | BLK_FEAT_FUA,
	};

	if (bdev_stable_writes(bdev))
		limits.features |= BLK_FEAT_STABLE_WRITES;
	return blk_alloc_disk(&limits, NUMA_NO_NODE);
}

#else

#define SILO_BACKING_MODE	(FMODE_READ | FMODE_WRITE | FMODE_EXCL)

static inline struct block_device *silo_open_backing(const char *path, void *holder)
{
	return blkdev_get_by_path(path, SILO_BACKING_MODE, holder);
}

static inline void silo_close_backing(struct block_device *bdev)
{
	blkdev_put(bdev, SILO_BACKING_MODE);
}

static inline struct gendisk *silo_alloc_disk(struct block_device *bdev)
{
	struct gendisk *disk = blk_alloc_disk(NUMA_NO_NODE);
	struct request_queue *queue;

	if (!disk)
		return ERR_PTR(-ENOMEM);

	queue = disk->queue;
	blk_queue_logical_block_size(queue, PAGE_SIZE);
	blk_queue_physical_block_size(queue, PAGE_SIZE);
	blk_queue_max_hw_sectors(queue, SILO_MAX_SECTORS);
	blk_queue_max_discard_sectors(queue, SILO_MAX_DISCARD_SECTORS);
	queue->limits.discard_granularity = PAGE_SIZE;
	blk_queue_dma_alignment(queue, bdev_dma_alignment(bdev));
	blk_queue_write_cache(queue, true, true);
	blk_queue_flag_set(QUEUE_FLAG_NONROT, queue);
	if (bdev_stable_writes(bdev))
		blk_queue_flag_set(QUEUE_FLAG_STABLE_WRITES, queue);
	return disk;
}

#endif

/* Held pages were already judged cold, so they go faster than other caches. */
#define SILO_SHRINK_SEEKS	1

typedef unsigned long silo_shrinker_fn(struct shrinker *shrinker, struct shrink_control *sc);

#if LINUX_VERSION_CODE >= KERNEL_VERSION(6, 7, 0)

static inline struct shrinker *silo_add_shrinker(silo_shrinker_fn *count, silo_shrinker_fn *scan)
{
	struct shrinker *shrinker = shrinker_alloc(0, "silo");

	if (!shrinker)
		return NULL;
	shrinker->count_objects = count;
	shrinker->scan_objects = scan;
	shrinker->seeks = SILO_SHRINK_SEEKS;
	shrinker->batch = SILO_RUN_PAGES;
	shrinker_register(shrinker);
	return shrinker;
}

static inline void silo_remove_shrinker(struct shrinker *shrinker)
{
	shrinker_free(shrinker);
}

#else

static inline struct shrinker *silo_add_shrinker(silo_shrinker_fn *count, silo_shrinker_fn *scan)
{
	struct shrinker *shrinker = kzalloc(sizeof(*shrinker), GFP_KERNEL);

	if (!shrinker)
		return NULL;
	shrinker->count_objects = count;
	shrinker->scan_objects = scan;
	shrinker->seeks = SILO_SHRINK_SEEKS;
	shrinker->batch = SILO_RUN_PAGES;
	if (register_shrinker(shrinker, "silo")) {
		kfree(shrinker);
		return NULL;
	}
	return shrinker;
}

static inline void silo_remove_shrinker(struct shrinker *shrinker)
{
	unregister_shrinker(shrinker);
	kfree(shrinker);
}

#endif

#endif /* SILO_COMPAT_H */
