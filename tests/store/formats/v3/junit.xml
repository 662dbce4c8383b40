<?xml version="1.0" encoding="utf-8"?>
<testsuites tests="7" failures="3" errors="0" name="blindprobe">
  <testsuite tests="1" failures="0" errors="0" skipped="0" name="blindprobe.verdict">
    <testcase classname="blindprobe.verdict" name="the audit came to a verdict">
      <system-out>Broken: the attack succeeded on 3 of 6 images at linf epsilon 8/255, within 100 queries each.</system-out>
    </testcase>
  </testsuite>
  <testsuite tests="6" failures="3" errors="0" skipped="0" name="blindprobe.images">
    <testcase classname="blindprobe.images" name="blue/0.png">
      <failure message="broken: square succeeded in 22 queries, with a perturbation of linf 8/255 (blue -&gt; red): adversarial/square/0-56fb2138d8bb.png" type="verified">broken: square succeeded in 22 queries, with a perturbation of linf 8/255 (blue -&gt; red): adversarial/square/0-56fb2138d8bb.png</failure>
    </testcase>
    <testcase classname="blindprobe.images" name="blue/1.png">
      <system-out>held (budget_exhausted): the attack failed within 100 queries</system-out>
    </testcase>
    <testcase classname="blindprobe.images" name="green/0.png">
      <failure message="broken: square succeeded in 47 queries, with a perturbation of linf 8/255 (green -&gt; red): adversarial/square/0-806d40501cf8.png" type="verified">broken: square succeeded in 47 queries, with a perturbation of linf 8/255 (green -&gt; red): adversarial/square/0-806d40501cf8.png</failure>
    </testcase>
    <testcase classname="blindprobe.images" name="green/1.png">
      <system-out>held (budget_exhausted): the attack failed within 100 queries</system-out>
    </testcase>
    <testcase classname="blindprobe.images" name="red/0.png">
      <failure message="broken: square succeeded in 44 queries, with a perturbation of linf 8/255 (red -&gt; blue): adversarial/square/0-d00c5abed868.png" type="verified">broken: square succeeded in 44 queries, with a perturbation of linf 8/255 (red -&gt; blue): adversarial/square/0-d00c5abed868.png</failure>
    </testcase>
    <testcase classname="blindprobe.images" name="red/1.png">
      <system-out>held (budget_exhausted): the attack failed within 100 queries</system-out>
    </testcase>
  </testsuite>
</testsuites>
