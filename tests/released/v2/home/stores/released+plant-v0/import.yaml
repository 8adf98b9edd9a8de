# To repeat this import: offline-rl import --config FILE --force
format_version: 1
name: released/plant-v0
files:
- /project/logs/plant1.csv
- /project/logs/plant2.csv
action_bounds:
- -1.0
- 1.0
