// SPDX-License-Identifier: GPL-2.0-only
/* /sys/block/silo0/silo/, with one value in each file. */
#include "silo.h"

#include <linux/device.h>
#include <linux/sysfs.h>

static struct silo *dev_to_silo(struct device *dev)
{
	return dev_to_disk(dev)->private_data;
}

#define SILO_SHOW(name, expression)						\
static ssize_t name##_show(struct device *dev, struct device_attribute *attr,	\
			   char *buf)						\
{										\
	struct silo *silo = dev_to_silo(dev);					\
	unsigned long value;							\
										\
	spin_lock_irq(&silo->lock);						\
	value = (expression);							\
	spin_unlock_irq(&silo->lock);						\
	return sysfs_emit(buf, "%lu\n", value);					\
}

SILO_SHOW(cached_pages, silo_cached_pages(silo))
SILO_SHOW(hits, silo->stats.hits)
SILO_SHOW(misses, silo->stats.misses)
SILO_SHOW(evicted_pages, silo->stats.evicted_pages)
SILO_SHOW(prefetched_pages, silo->stats.prefetched_pages)
SILO_SHOW(written_through_pages, silo->stats.written_through_pages)
SILO_SHOW(backing_errors, silo->stats.backing_errors)
SILO_SHOW(cooling_seconds, silo->cooling_seconds)
SILO_SHOW(max_cached_pages, silo->max_cached_pages)

static ssize_t cooling_seconds_store(struct device *dev, struct device_attribute *attr,
				     const char *buf, size_t len)
{
	struct silo *silo = dev_to_silo(dev);
	unsigned int seconds;
	int err;

	err = kstrtouint(buf, 10, &seconds);
	if (err)
		return err;

	spin_lock_irq(&silo->lock);
	silo->cooling_seconds = seconds;
	spin_unlock_irq(&silo->lock);
	silo_evict_now(silo);
	return len;
}

static ssize_t max_cached_pages_store(struct device *dev, struct device_attribute *attr,
				      const char *buf, size_t len)
{
	struct silo *silo = dev_to_silo(dev);
	unsigned long nr_pages;
	int err;

	err = kstrtoul(buf, 10, &nr_pages);
	if (err)
		return err;

	spin_lock_irq(&silo->lock);
	silo->max_cached_pages = nr_pages;
	spin_unlock_irq(&silo->lock);
	silo_evict_now(silo);
	return len;
}

static ssize_t prefetch_store(struct device *dev, struct device_attribute *attr,
			      const char *buf, size_t len)
{
	unsigned long nr_pages;
	int err;

	err = kstrtoul(buf, 10, &nr_pages);
	if (err)
		return err;

	silo_prefetch(dev_to_silo(dev), nr_pages);
	return len;
}

static DEVICE_ATTR_RO(cached_pages);
static DEVICE_ATTR_RO(hits);
static DEVICE_ATTR_RO(misses);
static DEVICE_ATTR_RO(evicted_pages);
static DEVICE_ATTR_RO(prefetched_pages);
static DEVICE_ATTR_RO(written_through_pages);
static DEVICE_ATTR_RO(backing_errors);
static DEVICE_ATTR_RW(cooling_seconds);
static DEVICE_ATTR_RW(max_cached_pages);
static DEVICE_ATTR_WO(prefetch);

static struct attribute *silo_attributes[] = {
	&dev_attr_cached_pages.attr,
	&dev_attr_hits.attr,
	&dev_attr_misses.attr,
	&dev_attr_evicted_pages.attr,
	&dev_attr_prefetched_pages.attr,
	&dev_attr_written_through_pages.attr,
	&dev_attr_backing_errors.attr,
	&dev_attr_cooling_seconds.attr,
	&dev_attr_max_cached_pages.attr,
	&dev_attr_prefetch.attr,
	NULL,
};

static const struct attribute_group silo_attribute_group = {
	.name = "silo",
	.attrs = silo_attributes,
};

const struct attribute_group *silo_attribute_groups[] = {
	&silo_attribute_group,
	NULL,
};
