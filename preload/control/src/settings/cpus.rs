//! Lists of processors, written as `taskset -c` takes them.

use std::fmt;

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};

use super::Setting;

/// One processor or more. The service thread makes these while traffic runs, so they allocate nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cpus(CpuSet);

/// A setting names processors on which the process may not run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} names CPU {missing}, which is absent, offline or outside this process's cpuset; \
     `lscpu -e` lists the CPUs",
    setting.flag()
)]
pub struct CpuError {
    setting: Setting,
    missing: String,
}

impl Cpus {
    pub(super) fn parse(list: &str) -> Option<Self> {
        let mut set = CpuSet::new();
        for range in list.split(',').map(super::range::<usize>) {
            let range = range.filter(|range| *range.end() < CpuSet::MAX_CPU)?;
            range.for_each(|cpu| set.set(cpu));
        }
        Self::of(set)
    }

    /// Where the calling thread may run.
    pub fn current() -> Option<Self> {
        Self::of_thread(0)
    }

    /// Where the thread with this id may run.
    pub fn of_thread(id: i32) -> Option<Self> {
        Self::of(sched_getaffinity(Pid::from_raw(id)).ok()?)
    }

    pub fn count(&self) -> usize {
        self.0.count() as usize
    }

    /// `None` if that leaves none.
    pub fn without(&self, others: &Self) -> Option<Self> {
        let mut set = self.0;
        others.each().for_each(|cpu| set.unset(cpu));
        Self::of(set)
    }

    /// Moves the calling thread to these processors, or to those of them that it may use.
    pub fn pin(&self, setting: Setting) -> Result<(), CpuError> {
        let granted = sched_setaffinity(None, &self.0).ok().and(Self::current());
        let missing = granted.map_or(Some(self.clone()), |granted| self.without(&granted));
        let missing = missing.as_ref().map(Self::to_string);
        missing.map_or(Ok(()), |missing| Err(CpuError { setting, missing }))
    }

    fn of(set: CpuSet) -> Option<Self> {
        (set.count() > 0).then_some(Self(set))
    }

    fn each(&self) -> impl Iterator<Item = usize> {
        (0..CpuSet::MAX_CPU).filter(|&cpu| self.0.is_set(cpu))
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<usize> = self.each().collect();
        let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next);
        let runs = runs.map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        formatter.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_and_written_as_taskset_does() {
        let cpus = Cpus::parse("7,0,2-4,3").unwrap();
        assert_eq!(cpus.to_string(), "0,2-4,7");
        let rest = cpus.without(&Cpus::parse("3,7").unwrap());
        assert_eq!(rest.unwrap().to_string(), "0,2,4");
        assert_eq!(cpus.without(&cpus), None);
    }

    #[test]
    fn a_bad_list_is_refused() {
        for list in ["", "1,", "3-2", "1-", "a", "1 2", "0-99999999999"] {
            assert_eq!(Cpus::parse(list), None, "{list:?}");
        }
    }
}
